"""Runs on a node. It uploads a folder to the bucket `slides`, and prints a signed URL for each SVS file."""

import sys
from pathlib import Path

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

if __name__ == "__main__":
    folder, client = Path(sys.argv[1]), boto3.client("s3", config=Config(signature_version="s3v4"))
    client.create_bucket(Bucket="slides")
    for path in sorted(folder.rglob("*")):
        key = path.relative_to(folder).as_posix()
        if path.is_dir():  # Web consoles store a folder as an empty object.
            client.put_object(Bucket="slides", Key=f"{key}/")
            continue
        # Large slides are uploaded in parts, which gives another kind of ETag.
        client.upload_file(str(path), "slides", key, Config=TransferConfig(multipart_threshold=100_000))
        if path.suffix == ".svs":
            print(client.generate_presigned_url("get_object", {"Bucket": "slides", "Key": key}))
