FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY config config
COPY migrations migrations
COPY chatsvc chatsvc
RUN python -m venv /opt/chatsvc && /opt/chatsvc/bin/pip install --no-cache-dir -c constraints.txt ".[local,tracing]"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home chatsvc && install -d -o chatsvc -m 700 /data
COPY --from=build /opt/chatsvc /opt/chatsvc
ENV PATH=/opt/chatsvc/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    CHATSVC_HOST=0.0.0.0 \
    CHATSVC_DATA_DIR=/data \
    HF_HOME=/data/huggingface
USER 10001
VOLUME /data
EXPOSE 8000
CMD ["chatsvc", "serve"]
