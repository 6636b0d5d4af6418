"""The prefix cache. Pure: it names blocks and never touches their contents."""
