"""`warmroute demo`: the same chats through two policies, on real workers."""
