# yaml-language-server: $schema=fleet.schema.json
# The least that a fleet file needs: warmroute router --config config/minimal.yaml
version: 1
models:
  - name: chat  # what clients ask for and the workers serve
    pools:
      - urls: [http://127.0.0.1:8001, http://127.0.0.1:8002]
