# Prefixes that a worker pins at start-up: warmroute worker --pin-file config/pins.yaml
version: 1
pins:
  - name: support
    messages:
      - role: system
        content: >-
          You answer questions for the customers of a bicycle shop. Be brief, ask for the order number before you
          discuss an order, and say so when you do not know.
  - name: glossary
    ttl_s: 86400  # without it, a pin never lapses
    prompt: |
      Glossary. Block: a fixed number of tokens, cached together. Prefix: the start of a prompt.
      Thrash: a miss on a block that was cached and has been evicted.
