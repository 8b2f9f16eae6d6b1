# A server, two actors, an evaluator and a learner. See docs/guides/docker.md.
name: replaysvc

x-token: &token ${REPLAYSVC_TOKEN:?set it to a secret of your choice}

x-client: &client
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: learner
  init: true
  restart: on-failure:3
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

  # The actors and the evaluator take the task and the settings from the learner, through the store.
  actor:
    <<: *client
    command: [train, --role, actor]
    deploy:
      replicas: 2

  evaluator:
    <<: *client
    command: [train, --role, eval]

  learner:
    <<: *client
    command: [train, --role, learner, --task, "${REPLAYSVC_TASK:-gym:CartPole-v1}", --logdir, /logs]
    # Time to write a checkpoint.
    stop_grace_period: 1m
    volumes:
      - logs:/logs

volumes:
  store:
  logs:
