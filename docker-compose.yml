# `docker compose up` chats with the embedded model. docs/guides/operations.md lists the variables that it reads.
name: chatsvc

services:
  chatsvc:
    build: .
    restart: unless-stopped
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    environment:
      CHATSVC_DATABASE_URL: postgresql://chatsvc@/chatsvc?host=/run/postgresql
      CHATSVC_REDIS_URL: redis://redis:6379/0
      CHATSVC_WORKERS: ${WORKERS:-1}
      CHATSVC_SECRET: ${CHATSVC_SECRET:-}
      CHATSVC_MODELS__DEFAULT__BASE_URL: ${MODEL_URL:-}
      CHATSVC_MODELS__DEFAULT__NAME: ${MODEL_NAME:-}
      CHATSVC_MODELS__DEFAULT__API_KEY: ${MODEL_API_KEY:-}
      CHATSVC_MODELS__DEFAULT__CONTEXT_TOKENS: ${MODEL_CONTEXT_TOKENS:-}
      CHATSVC_MODELS__DEFAULT__TOKENIZER: ${MODEL_TOKENIZER:-}
      HF_ENDPOINT: ${HF_ENDPOINT:-https://huggingface.co}
    extra_hosts: ["host.docker.internal:host-gateway"]
    networks: [default, hot]
    volumes: ["data:/data", "postgres-socket:/run/postgresql"]
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
    # Longer than grace_seconds, so that running replies can finish.
    stop_grace_period: 40s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz', timeout=4)"]
      interval: 10s
      timeout: 5s
      # The first start downloads the embedded model.
      start_period: 15m

  # It has no network, only a socket that it shares with the service, and so needs no password.
  postgres:
    image: postgres:17
    restart: unless-stopped
    network_mode: none
    environment:
      POSTGRES_USER: chatsvc
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes: ["postgres:/var/lib/postgresql/data", "postgres-socket:/var/run/postgresql"]
    healthcheck:
      # Over TCP, since the server that sets up a new database answers on the socket and then restarts.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, chatsvc]
      interval: 2s
      retries: 30

  # Nothing in Redis needs to last, so it has no volume and may evict.
  redis:
    image: redis:7.2  # the last under the BSD licence
    restart: unless-stopped
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, volatile-lru]
    networks: [hot]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

networks:
  hot: { internal: true }

volumes:
  data:
  postgres:
  postgres-socket:
