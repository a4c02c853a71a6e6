"""Object Storage. A bucket is a folder, so that a job's mount of it can be that folder."""

import base64
import hashlib
import os
import re
import time
import uuid
from contextlib import suppress
from email.utils import formatdate
from stat import S_ISREG
from urllib.parse import quote, unquote

from .protocol import COMPARTMENT, NAMESPACE, ApiError, Reply, invalid, timestamp

_BUCKET = r"/n/([^/]+)/b/([^/]+)"
ROUTES = [
    ("GET", r"/n/?", "get_namespace"),
    ("GET|HEAD", rf"{_BUCKET}/?", "get_bucket"),
    ("GET", rf"{_BUCKET}/o/?", "list_objects"),
    ("GET|HEAD", rf"{_BUCKET}/o/(.+)", "get_object"),
    ("PUT", rf"{_BUCKET}/o/(.+)", "put_object"),
    ("DELETE", rf"{_BUCKET}/o/(.+)", "delete_object"),
    ("POST", rf"{_BUCKET}/u/?", "create_multipart_upload"),
    ("PUT", rf"{_BUCKET}/u/(.+)", "upload_part"),
    ("POST", rf"{_BUCKET}/u/(.+)", "commit_multipart_upload"),
    ("DELETE", rf"{_BUCKET}/u/(.+)", "abort_multipart_upload"),
]


def _md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _etag(stat):
    return f"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"


class Objects:
    page_size = 1000

    def __init__(self, folder):
        self._folder, self.uploads = folder, {}
        self.unsent = None  # a pattern for the names of files that a mount has, and the bucket has not yet
        self._checksums, self._metadata = {}, {}  # by ETag, of what came through the API

    def add_bucket(self, name):
        for part in ("tree", "aside"):
            (self._folder / name / part).mkdir(parents=True)

    def folder_of(self, namespace, bucket):
        if namespace != NAMESPACE or bucket not in os.listdir(self._folder):
            said = f"Either the bucket named '{bucket}' does not exist in the namespace '{namespace}'"
            raise ApiError(404, "BucketNotFound", f"{said} or you are not authorized to access it")
        return self._folder / bucket / "tree"

    def names(self, namespace, bucket, prefix=""):
        tree = self.folder_of(namespace, bucket)
        names = [unquote(name[1:]) for name in os.listdir(tree.with_name("aside"))]
        for folder, _, files in os.walk(tree / prefix.rpartition("/")[0].lstrip("/")):
            names += [os.path.relpath(f"{folder}/{name}", tree) for name in files]
        return sorted(name for name in names if name.startswith(prefix) and not self._is_unsent(name))

    def read(self, namespace, bucket, key):
        return self._find(namespace, bucket, key)[0].read_bytes()

    def write(self, namespace, bucket, key, data, metadata=(), checksum=None):
        if len(key.encode()) > 1024 or re.search("[\r\n\0]", key):
            raise ApiError(400, "InvalidObjectName", "The object name is not valid.")
        draft = self._folder / bucket / uuid.uuid4().hex
        places = self._places(namespace, bucket, key)
        draft.write_bytes(data)
        etag = _etag(draft.stat())
        self._checksums[etag] = checksum or _md5(data)
        self._metadata[etag] = {name: value for name, value in metadata if name.startswith("opc-meta-")}
        for path in places:
            with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
                break
        return etag

    # The operations

    def get_namespace(self, call):
        return Reply(NAMESPACE)

    def get_bucket(self, call, namespace, bucket):
        self.folder_of(namespace, bucket)
        return Reply({"namespace": namespace, "name": bucket, "compartmentId": COMPARTMENT, "etag": "1"})

    def list_objects(self, call, namespace, bucket):
        query, objects, folders = call.query, [], set()
        prefix, fields = query.get("prefix", ""), query.get("fields", "").lower().split(",")
        names = [
            name
            for name in self.names(namespace, bucket, prefix)
            if name >= query.get("start", "") and name > query.get("startAfter", "")
        ]
        size = min(int(query.get("limit", 1000)), self.page_size)
        for name in names[:size]:
            if query.get("delimiter") and "/" in name[len(prefix) :]:
                folders.add(name[: name.index("/", len(prefix)) + 1])
                continue
            with suppress(ApiError, FileNotFoundError):  # deleted meanwhile
                path, stat = self._find(namespace, bucket, name)
                known = {"size": stat.st_size, "etag": _etag(stat)}
                known |= dict.fromkeys(("timeCreated", "timeModified"), timestamp(stat.st_mtime))
                known["md5"] = self._checksums.get(known["etag"]) or _md5(path.read_bytes())
                objects.append({"name": name} | {key: known[key] for key in known if key.lower() in fields})
        more = {"nextStartWith": names[size]} if len(names) > size else {}
        return Reply({"objects": objects, "prefixes": sorted(folders), **more})

    def get_object(self, call, namespace, bucket, key):
        path, stat = self._find(namespace, bucket, key)
        data, etag = path.read_bytes(), _etag(stat)
        if call.headers.get("if-match", etag) != etag:
            raise ApiError(412, "IfMatchFailed", "The If-Match header does not match the entity tag.")
        checksum = self._checksums.get(etag) or _md5(data)
        headers = {"ETag": etag, "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}
        headers |= {"Accept-Ranges": "bytes", "storage-tier": "Standard", "version-id": etag}
        headers |= self._metadata.get(etag, {})
        headers["opc-multipart-md5" if "-" in checksum else "Content-MD5"] = checksum
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", call.headers.get("range", ""))):
            return Reply(data, headers)
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        if start > end:
            raise ApiError(416, "InvalidRange", "The requested range is not satisfiable.")
        return Reply(
            data[start : end + 1], {**headers, "Content-Range": f"bytes {start}-{end}/{len(data)}"}, 206
        )

    def put_object(self, call, namespace, bucket, key):
        checksum = self._checked(call)
        return Reply(
            b"",
            {
                "ETag": self.write(namespace, bucket, key, call.body, call.headers.items()),
                "opc-content-md5": checksum,
            },
        )

    def delete_object(self, call, namespace, bucket, key):
        self._find(namespace, bucket, key)[0].unlink()
        return Reply(status=204)

    def create_multipart_upload(self, call, namespace, bucket):
        self.folder_of(namespace, bucket)
        key, upload = call.json()["object"], str(uuid.uuid4())
        self.uploads[key, upload] = {"metadata": (call.json().get("metadata") or {}).items()}
        return Reply({"namespace": namespace, "bucket": bucket, "object": key, "uploadId": upload})

    def upload_part(self, call, namespace, bucket, key):
        if not 1 <= (number := int(call.query["uploadPartNum"])) <= 10_000:
            raise invalid("uploadPartNum must be between 1 and 10000")
        checksum = self._checked(call)
        self._parts(call, key)[number] = call.body
        return Reply(b"", {"ETag": checksum, "opc-content-md5": checksum})

    def commit_multipart_upload(self, call, namespace, bucket, key):
        sent = self._parts(call, key)
        listed = sorted((each["partNum"], each["etag"]) for each in call.json()["partsToCommit"])
        if not listed or any(number not in sent or _md5(sent[number]) != etag for number, etag in listed):
            raise ApiError(400, "InvalidUploadPart", "A part is missing, or its ETag does not match.")
        parts = [sent[number] for number, _ in listed]
        checksum = f"{_md5(b''.join(hashlib.md5(part).digest() for part in parts))}-{len(parts)}"
        etag = self.write(namespace, bucket, key, b"".join(parts), sent["metadata"], checksum)
        del self.uploads[key, call.query["uploadId"]]
        return Reply(b"", {"ETag": etag, "opc-multipart-md5": checksum})

    def abort_multipart_upload(self, call, namespace, bucket, key):
        self._parts(call, key)
        del self.uploads[key, call.query["uploadId"]]
        return Reply(status=204)

    def _parts(self, call, key):
        if (parts := self.uploads.get((key, call.query["uploadId"]))) is None:
            raise ApiError(404, "NoSuchUpload", "No such upload.")
        return parts

    def _checked(self, call):
        if call.headers.get("content-md5", checksum := _md5(call.body)) != checksum:
            raise ApiError(400, "UnmatchedContentMD5", "The computed MD5 does not match the header.")
        return checksum

    def _places(self, namespace, bucket, key):
        """A name that can't be a file's, such as `a/`, or `a` beside `a/b`, is kept aside."""
        tree = self.folder_of(namespace, bucket)
        aside = tree.with_name("aside") / f"_{quote(key, safe='')}"
        fits = not {"", ".", ".."} & set(key.split("/")) and not os.path.exists(aside)
        return [tree / key, aside] if fits else [aside]

    def _find(self, namespace, bucket, key):
        for path in self._places(namespace, bucket, key):
            with suppress(OSError):
                if S_ISREG(path.stat().st_mode) and not self._is_unsent(key):
                    return path, self._once_written(path)
        raise ApiError(404, "ObjectNotFound", f"The object '{key}' was not found in the bucket '{bucket}'")

    def _is_unsent(self, name):
        return bool(self.unsent and re.search(self.unsent, name))

    def _once_written(self, path):
        """A real mount sends a file when it is closed, so nobody sees half of one."""
        for _ in range(100):
            stat = path.stat()
            if _etag(stat) in self._checksums or time.time() - stat.st_mtime > (0.05 if stat.st_size else 1):
                break
            time.sleep(0.02)
        return stat
