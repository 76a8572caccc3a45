# MODEL="$PWD/models/support" docker compose -f serving/deploy/compose.yaml up
services:
  serving:
    build: .
    ports:  # There is no authentication, so only this machine may call.
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - ${MODEL:?set MODEL to the absolute base path of an export}:/models/model:ro
    restart: unless-stopped
