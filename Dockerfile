# docs/deploying.md says how to run it.
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built && mkdir /built/data

# This image has the C library and the certificate authorities, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /built/bin/ferrymq /usr/local/bin/ferrymq
COPY --from=build --chown=65532:65532 /built/data /var/lib/ferrymq
USER 65532:65532
# These addresses are not loopback, so the broker starts only with a user or --allow-anonymous.
# With users it also needs a certificate (FERRYMQ_TLS_CERT) or FERRYMQ_PLAINTEXT=always.
ENV FERRYMQ_DATA_DIR=/var/lib/ferrymq \
    FERRYMQ_LISTEN=0.0.0.0:5671,0.0.0.0:5672,0.0.0.0:61613,0.0.0.0:61614,0.0.0.0:61616 \
    FERRYMQ_HTTP=0.0.0.0:8161
VOLUME /var/lib/ferrymq
EXPOSE 5671 5672 61613 61614 61616 8161
# `status` finds the HTTP port in FERRYMQ_HTTP.
HEALTHCHECK --start-period=1m CMD ["/usr/local/bin/ferrymq", "status"]
ENTRYPOINT ["/usr/local/bin/ferrymq"]
CMD ["serve"]
