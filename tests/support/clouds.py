"""Keeps the clients of clouds, trackers, OpenAI and Ray on this machine. They read their settings when imported."""

import json
import os
import socket
import urllib.request

# Every client is pointed at this port, which refuses connections until the bucket's emulator listens on it.
SOCKET = socket.socket()
SOCKET.bind(("127.0.0.1", 0))
ADDRESS = f"127.0.0.1:{SOCKET.getsockname()[1]}"
URL = f"http://{ADDRESS}"


def keep_clients_local():
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "GCSFS_", "FSSPEC_GS", "FSSPEC_GCS", "WANDB_", "MLFLOW_", "OPENAI_", "RAY_")):
            del os.environ[name]
    if proxies := urllib.request.getproxies_environment():
        os.environ["no_proxy"] = f"127.0.0.1,{proxies.get('no', '')}"
    os.environ.update(
        DO_NOT_TRACK="1",
        # google-auth then finds no credentials, so orbax doesn't ask Google what kind of bucket it has.
        NO_GCE_CHECK="true",
        CLOUDSDK_CONFIG=os.devnull,
        GCE_METADATA_HOST=ADDRESS,
        GCE_METADATA_IP=ADDRESS,
        GCE_METADATA_ROOT=ADDRESS,
        STORAGE_EMULATOR_HOST=URL,
        FSSPEC_GCS=json.dumps({"token": "anon", "endpoint_url": URL}),
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        EPATH_USE_TF="false",
        # TensorStore looks for no credentials once it has a token.
        GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
        TENSORSTORE_GCS_BACKEND="gcs",
        TENSORSTORE_GCS_HTTP_URL=URL,
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL=URL,
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_TRACKING_URI=URL,
        OPENAI_BASE_URL=URL,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray then takes 127.0.0.1 as its address, on Linux too.
    )
