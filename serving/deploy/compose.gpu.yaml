# MODEL="$PWD/models/support" docker compose -f serving/deploy/compose.gpu.yaml up
services:
  serving:
    extends: {file: compose.yaml, service: serving}
    build: {context: ., dockerfile: Dockerfile.gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
