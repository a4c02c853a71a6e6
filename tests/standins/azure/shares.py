"""File shares: directories are real, and a file is made at its full size and then filled."""

import os
import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from .protocol import Fault, Reply, require
from .storage import Service, byte_range, elements, etag, page_of, stamps, xml

MAX_RANGE = 4 << 20
_MISSING = "The specified resource does not exist.", "ResourceNotFound", 404


class Shares(Service):
    kind, unit, whole_md5 = "file", "Share", "x-ms-content-md5"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._md5 = {}  # by inode, so that it follows a rename

    def serve(self, call, folder, name):
        require(
            not re.search(r'["\\:|<>*?]', name), "The name has a reserved character.", "InvalidResourceName"
        )
        path = folder / name
        require(path.parent.is_dir(), "The specified parent path does not exist.", "ParentNotFound", 404)
        if call.query.get("restype") == "directory":
            return self._directory(call, folder, path)
        if call.method == "PUT":
            return self._put(call, folder, path)
        require(path.is_file(), *_MISSING)
        if call.method == "DELETE":
            path.unlink()
            return Reply(202)
        md5 = self._md5.get(path.stat().st_ino)
        with path.open("rb") as file:
            return self.read(call, file, {"x-ms-type": "File", **({"Content-MD5": md5} if md5 else {})})

    def _put(self, call, folder, path):
        require(not path.is_dir(), "A directory has that name.", "ResourceTypeMismatch", 409)
        match call.query.get("comp"):
            case None:
                path.write_bytes(b"")
                os.truncate(path, int(call.headers["x-ms-content-length"]))
                self._md5[path.stat().st_ino] = call.headers.get(self.whole_md5)
            case "range":
                require(path.is_file(), *_MISSING)
                require(len(call.body) <= MAX_RANGE, "A range has 4 MiB at most.", "RequestBodyTooLarge", 413)
                first, last = byte_range(call)
                fits = last < path.stat().st_size and last + 1 - first == len(call.body)
                require(fits, "The range is not within the file.", "InvalidRange", 416)
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), call.body, first)
            case "rename":
                source = self.root / unquote(urlsplit(call.headers["x-ms-file-rename-source"]).path)[1:]
                require(source.is_relative_to(folder) and source.is_file(), *_MISSING)
                may = call.headers.get("x-ms-file-rename-replace-if-exists", "").lower() == "true"
                require(may or not path.exists(), "That name is taken.", "ResourceAlreadyExists", 409)
                source.replace(path)
                return Reply(200, headers=stamps(path.stat()))
            case other:
                raise Fault(400, "InvalidQueryParameterValue", f"comp={other} is not in this stand-in.")
        return Reply(201, headers=stamps(path.stat()))

    def _directory(self, call, folder, path):
        if call.method == "PUT":
            require(not path.is_file(), "A file has that name.", "ResourceTypeMismatch", 409)
            require(not path.exists(), "That name is taken.", "ResourceAlreadyExists", 409)
            path.mkdir()
            return Reply(201, headers=stamps(path.stat()))
        require(path.is_dir(), *_MISSING)
        if call.method == "DELETE":
            require(not any(path.iterdir()), "The directory is not empty.", "DirectoryNotEmpty", 409)
            path.rmdir()
            return Reply(202)
        if call.query.get("comp") != "list":
            return Reply(headers=stamps(path.stat()))
        names, marker = page_of(os.listdir(path), call.query)
        entries = []
        for name in names:
            with suppress(FileNotFoundError):  # a job has renamed it
                entries.append(_entry(path / name, call.query.get("include", "").lower()))
        return xml(
            f'<EnumerationResults ServiceEndpoint="https://{call.headers["Host"]}/" '
            f'ShareName="{folder.name}" DirectoryPath=""><Entries>{"".join(entries)}</Entries>'
            f"<NextMarker>{marker}</NextMarker></EnumerationResults>"
        )


def _entry(path, included):
    stat, tag = path.stat(), "Directory" if path.is_dir() else "File"
    properties = {"Content-Length": stat.st_size} if tag == "File" else {}
    if "etag" in included:
        properties["Etag"] = etag(stat)
    if "timestamps" in included:
        properties["Last-Modified"] = stamps(stat)["Last-Modified"]
    return f"<{tag}>{elements({'Name': path.name})}<Properties>{elements(properties)}</Properties></{tag}>"
