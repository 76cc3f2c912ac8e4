"""A GitHub on loopback: the real `git http-backend`, LFS, and as much of the API as gh asks for."""

import base64
import json
import os
import subprocess

from support.servers import Web

TOKEN = "ghp_dummy0123456789abcdefghijklmnopqrstu"
PASSWORD = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
STORAGE = "objects.githubusercontent.com"
SIGNED = "RemoteAuth for-one-object"
_LFS = "application/vnd.git-lfs+json"
_PULL_REQUEST = {
    "id": "P", "number": 1, "title": "Title", "state": "OPEN", "mergeStateStatus": "CLEAN",
    "baseRefName": "main", "headRefName": "topic", "headRepositoryOwner": {"login": "acme"},
}  # fmt: skip


class GitHub(Web):
    """The server has `root`, which holds OWNER/NAME.git; `name`; `objects`; and `lfs_host`."""

    do_PUT = do_PATCH = do_DELETE = Web.do_GET

    def reply(self):
        path, _, query = self.path.partition("?")
        is_git = ".git/" in path or path.endswith(("/info/refs", "-pack"))
        if path.startswith("/objects/"):
            self.lfs_object(path.rpartition("/")[2])
        elif self.headers.get_all("Authorization") != [PASSWORD if is_git else f"Bearer {TOKEN}"]:
            self.send(b"Bad credentials", 401, **{"WWW-Authenticate": 'Basic realm="GitHub"'})
        elif path.startswith("/acme/renamed"):
            self.send(b"", 301, Location=f"https://{self.server.name}" + self.path.replace("renamed", "app"))
        elif "/moved-to/" in path:
            self.send(b"", 302, Location=f"https://{path.partition('/moved-to/')[2]}?{query}".rstrip("?"))
        elif "/info/lfs/" in path:
            self.lfs(path)
        elif is_git:
            self.git(path, query)
        elif path.endswith("/graphql"):
            self.send({"data": self.graphql(json.loads(self.body))})
        else:
            self.send({"path": path, "headers": dict(self.headers), "encoded": PASSWORD})

    def git(self, path, query):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": self.server.root,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=self.body, env=variables, capture_output=True)
        head, _, body = output.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.send(body, int(headers.pop("Status", "200").split()[0]), **headers, Echo=PASSWORD)

    def lfs(self, path):
        asked = json.loads(self.body)
        answer = {"ours": [], "theirs": []}
        if path.endswith("/batch"):
            for item in asked["objects"]:
                href = f"https://{self.server.lfs_host}/objects/{item['oid']}"
                item["actions"] = {asked["operation"]: {"href": href, "header": {"Authorization": SIGNED}}}
            answer = {"objects": asked["objects"]}
        self.send(json.dumps(answer).encode(), **{"Content-Type": _LFS})

    def lfs_object(self, name):
        if self.command == "PUT":
            self.server.objects[name] = self.body
        self.send(self.server.objects.get(name, b"stored"))

    def graphql(self, asked):
        if "createPullRequest" in asked["query"]:
            url = f"https://{self.server.name}/acme/app/pull/1"
            return {"createPullRequest": {"pullRequest": {"id": "P", "url": url}}}
        if asked["query"].startswith("mutation"):
            return {}
        if "pullRequest(" in asked["query"]:
            return {"repository": {"pullRequest": _PULL_REQUEST}}
        if "pullRequests(" in asked["query"]:
            return {"repository": {"pullRequests": {"nodes": []}}}
        if "__type" in asked["query"]:
            return {}
        repository = {"id": "R", "name": "app", "owner": {"login": "acme"}, "viewerPermission": "WRITE"}
        repository["defaultBranchRef"] = {"name": "main"}
        if "repo_000" in asked["query"]:
            return {"viewer": {"login": "someone"}, "repo_000": repository}
        return (
            {"repository": repository}
            if "repository(" in asked["query"]
            else {"viewer": {"login": "someone"}}
        )


def make_repositories(root):
    """acme/app, with one commit, whose submodule is acme/lib."""
    script = """
        git init -q -b main lib && echo lib >lib/lib.txt && git -C lib add . && git -C lib commit -qm lib
        git init -q -b main app && cd app && echo app >app.txt
        printf '[submodule "lib"]\\npath = lib\\nurl = git@github.com:acme/lib.git\\n' >.gitmodules
        git add . && git update-index --add --cacheinfo "160000,$(git -C ../lib rev-parse HEAD),lib"
        git commit -qm app && cd ..
        for name in app lib; do git clone -q --bare $name acme/$name.git; done
    """
    identity = {"NAME": "Test", "EMAIL": "test@example.com"}
    variables = {
        f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in identity.items()
    }
    subprocess.run(["sh", "-ec", script], cwd=root, env=variables | {"PATH": os.environ["PATH"]}, check=True)
