# MODEL="$PWD/models/support" docker compose -f serving/deploy/compose.yaml up
services:
  serving:
    build: {context: .}
    platform: linux/amd64  # The stock image has no other.
    init: true  # As process 1, the server would ignore SIGTERM.
    ports:  # There is no authentication, so only this machine may call.
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - ${MODEL:?set MODEL to the absolute base path of an export}:/models/model:ro
    restart: unless-stopped
