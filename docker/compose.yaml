# A server, two actors and a learner. See docs/docker.md.
name: replaysvc

x-token: &token ${REPLAYSVC_TOKEN:?set it to a secret of your choice}

x-client: &client
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: learner
  init: true
  environment:
    REPLAYSVC_STORE: http://server:8765
    REPLAYSVC_TOKEN: *token
  # Also makes the clients stop first, while the server can still take their last rows.
  depends_on:
    server:
      condition: service_healthy

services:
  server:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: server
    init: true
    restart: unless-stopped
    environment:
      REPLAYSVC_TOKEN: *token
    ports:
      - ${REPLAYSVC_PUBLISH:-127.0.0.1:8765}:8765
    volumes:
      - store:/data

  actor:
    <<: *client
    entrypoint: [python, -m, replaysvc_dreamer.actor]
    command: [--task, "${REPLAYSVC_TASK:-gym:CartPole-v1}", --rate, "200"]
    restart: on-failure:3
    deploy:
      replicas: 2

  learner:
    <<: *client
    command: [train, --logdir, /logs, --min-steps, "1000", --steps, "0"]
    volumes:
      - logs:/logs

volumes:
  store:
  logs:
