# A shared control plane. Put its settings in a file named .env beside this one; docs/reference/settings.md lists them.
services:
  plane:
    build: .
    init: true
    stop_grace_period: 45s
    # While it is down, nobody ends the machines that it rented.
    restart: unless-stopped
    ports:
      # For an HTTPS proxy on this host: keys and tokens travel with every request.
      - ${FLASH_LISTEN:-127.0.0.1:8080}:8080
    env_file:
      - path: .env
        required: false
    environment:
      FLASH_API_KEY:
      FLASH_PUBLIC_URL: ${FLASH_PUBLIC_URL:?give the URL at which workers reach the plane}
      FLASH_DATA_DIR: /var/lib/flash
      FLASH_WORKER_IMAGE:
      RUNPOD_API_KEY:
      LAMBDA_API_KEY:
      VAST_API_KEY:
    volumes:
      - data:/var/lib/flash

volumes:
  data:
