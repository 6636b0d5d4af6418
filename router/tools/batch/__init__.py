"""`warmroute batch`: runs an OpenAI batch file through a router."""
