# yaml-language-server: $schema=fleet.schema.json
# A router and two workers on this machine, with no Redis: warmroute up config/local.yaml
version: 1
listen:
  port: ${PORT:-30000}
models:
  - name: chat
    aliases: [default]  # clients may ask for this name too
    source: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder
    pools:
      - local:
          workers: 2  # restarted when they die
          args: [--cache-tokens, 16384]  # any other flags of `warmroute worker`
    pins:
      - name: support
        replicas: 2  # cached on both workers
        messages:
          - role: system
            content: >-
              You answer questions for the customers of a bicycle shop. Be brief, ask for the order number before you
              discuss an order, and say so when you do not know.
