"""How an engine turns a request body into what its chat template sees."""

ChatRules = str
OWN_RULES: ChatRules = "warmroute"
