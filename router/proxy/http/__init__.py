"""The sockets: a server for clients and a transport to workers. Nothing here knows about prompts or tenants."""
