"""Checks that the staging bucket is where Vertex demands it: in the job's region, and in no other."""

from __future__ import annotations

from ... import storage


def create_command(bucket: str, region: str) -> str:
    return f"gcloud storage buckets create gs://{bucket} --location {region}"


def problem_with(staging: str, project: str, region: str) -> str | None:
    """Returns the bucket's problem and, on later lines, the fix. A bucket that can't be read gives None."""
    bucket = staging.removeprefix("gs://").partition("/")[0]
    try:
        facts = storage.Location(staging).bucket_info()
    except storage.NoBucket:
        return f"There is no bucket {bucket}.\nCheck --staging, or make it: {create_command(bucket, region)}"
    except storage.StorageError:  # the role for objects does not show the bucket itself
        return None
    if (place := str(facts["location"]).lower()) == region:
        return None
    move = f", or run the job there with --region {place}" if facts.get("locationType") == "region" else ""
    return (
        f"The bucket {bucket} is in {place}, and Vertex needs one in the job's region, {region}.\n"
        f"{advice(project, region)}{move}."
    )


def advice(project: str, region: str) -> str:
    """Returns how to get a bucket that Vertex accepts, as a sentence without its full stop."""
    name = f"{project.replace(':', '-').replace('.', '-')}-dtrain-{region}"
    return f"Make one: {create_command(name, region)}\nThen give --staging gs://{name}"
