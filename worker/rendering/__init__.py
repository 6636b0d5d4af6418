"""From a request body to prompt tokens: a model's files, its tokenizer and its chat templates."""
