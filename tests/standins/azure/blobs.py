"""Block blobs. A folder that a mount has made shows as an empty blob, marked hdi_isfolder."""

import base64
import collections
import hashlib
import os
import uuid
from contextlib import suppress
from xml.etree import ElementTree

from .protocol import Fault, Reply, require
from .storage import Service, elements, etag, page_of, stamps, xml


class Blobs(Service):
    kind, unit, whole_md5 = "blob", "Container", "x-ms-blob-content-md5"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._blocks, self._md5 = collections.defaultdict(dict), {}
        self._implied = set()  # folders that are only part of some blob's name

    def names(self, folder):
        return [
            os.path.relpath(path, folder)
            for parent, folders, files in os.walk(folder)
            for name in (*folders, *files)
            if (path := os.path.join(parent, name)) not in self._implied
        ]

    def serve(self, call, folder, name):
        path, part = folder / name, call.query.get("comp")
        if part == "list":
            return self._list(call, folder)
        if call.method == "PUT":
            return self._put(call, path, part)
        try:
            if not name or name.endswith("/") or str(path) in self._implied:
                raise FileNotFoundError
            if call.method == "DELETE":
                self.check_conditions(call, path.stat())
                self._implied.add(str(path)) if path.is_dir() else path.unlink()
                return Reply(202)
            headers = {"x-ms-blob-type": "BlockBlob"}
            if path.is_dir():
                return Reply(headers={**headers, **stamps(path.stat()), "x-ms-meta-hdi_isfolder": "true"})
            with path.open("rb") as file:
                return self.read(call, file, headers | self._digest(path, os.fstat(file.fileno())))
        except (FileNotFoundError, NotADirectoryError):
            raise Fault(404, "BlobNotFound", "The specified blob does not exist.") from None

    def _put(self, call, path, part):
        if part == "block":
            block, staged = call.query["blockid"], self._blocks[path]
            alike = all(len(each) == len(block) for each in staged)
            require(alike, "The ids of a blob's blocks must be of one length.", "InvalidBlobOrBlock")
            staged[block] = call.body
            return Reply(201)
        content, md5 = call.body, call.headers.get(self.whole_md5)
        if part == "blocklist":
            blocks = [each.text for each in ElementTree.fromstring(call.body)]
            known = set(blocks) <= set(self._blocks[path])
            require(known, "The specified block list is invalid.", "InvalidBlockList")
            content = b"".join(self._blocks[path][each] for each in blocks)
        else:
            require(part is None, f"comp={part} is not in this stand-in.", "InvalidQueryParameterValue")
            typed = call.headers.get("x-ms-blob-type") == "BlockBlob"
            require(typed, "x-ms-blob-type is missing.", "MissingRequiredHeader")
            real = base64.b64encode(hashlib.md5(content).digest()).decode()
            require(md5 in (None, real), "The MD5 in the request is not that of its body.", "Md5Mismatch")
            md5 = real
        taken = call.headers.get("If-None-Match") == "*" and path.exists()
        require(not taken, "The specified blob already exists.", "BlobAlreadyExists", 409)
        self.check_conditions(call, path.stat() if path.exists() else None)
        self._implied.update(str(parent) for parent in path.parents if not parent.exists())
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.root / uuid.uuid4().hex  # so that a mount never sees half a blob
        draft.write_bytes(content)
        stat = draft.stat()
        draft.replace(path)
        self._blocks.pop(path, None)
        self._md5[path, etag(stat)] = md5
        return Reply(201, headers=stamps(stat))

    def _digest(self, path, stat):
        """Returns the blob's digest. One that was written through a mount has none."""
        md5 = self._md5.get((path, etag(stat)))
        return {"Content-MD5": md5} if md5 else {}

    def _list(self, call, folder):
        names, prefix = self.names(folder), call.query.get("prefix", "")
        if delimiter := call.query.get("delimiter"):
            names = {name[: name.find(delimiter, len(prefix)) + 1] or name for name in names}
        names, marker = page_of(names, call.query)
        entries = []
        for name in names:
            with suppress(FileNotFoundError):  # a job has renamed it
                entries.append(self._entry(folder, name, "metadata" in call.query.get("include", "")))
        return xml(
            f'<EnumerationResults ServiceEndpoint="https://{call.headers["Host"]}/" '
            f'ContainerName="{folder.name}"><Blobs>{"".join(entries)}</Blobs>'
            f"<NextMarker>{marker}</NextMarker></EnumerationResults>"
        )

    def _entry(self, folder, name, with_metadata):
        if name.endswith("/"):
            return f"<BlobPrefix>{elements({'Name': name})}</BlobPrefix>"
        stat, marker = (folder / name).stat(), (folder / name).is_dir()
        properties = {
            "Last-Modified": stamps(stat)["Last-Modified"],
            "Etag": etag(stat).strip('"'),
            "Content-Length": 0 if marker else stat.st_size,
            "BlobType": "BlockBlob",
            **self._digest(folder / name, stat),
        }
        metadata = f"<Metadata>{elements({'hdi_isfolder': 'true'} if marker else {})}</Metadata>"
        return (
            f"<Blob>{elements({'Name': name})}<Properties>{elements(properties)}</Properties>"
            f"{metadata if with_metadata else ''}</Blob>"
        )
