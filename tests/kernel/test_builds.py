"""Real builds by an ordinary user: with a registry on loopback, and offline from the user's own cache."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile
from typing import NamedTuple

import pytest

from support.account import succeeded
from support.servers import Web

pytestmark = pytest.mark.thorough


class Registry(Web):
    def reply(self):
        body = self.server.files.get(self.path)
        self.send(body or b"", 200 if body else 404)


def tarball(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class Project(NamedTuple):
    """It needs the package `dep`. Each script that builds it prints "built"."""

    files: dict  # the registry's
    test: str
    fetch: str  # fills the cache
    run_offline: str
    cache: str


def cargo(user, url):
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    library = 'pub const WORD: &str = "built";'
    crate = tarball({"dep-1.0.0/Cargo.toml": manifest.format("dep"), "dep-1.0.0/src/lib.rs": library})
    entry = {"name": "dep", "vers": "1.0.0", "deps": [], "features": {}}
    user.write("index/config.json", json.dumps({"dl": url}))
    user.write("index/3/d/dep", json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}))
    user.shell(
        "cd index; git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm a"
    )
    user.write(".cargo/config.toml", f'[registries.own]\nindex = "file://{user.workspace}/index"')
    user.write("Cargo.toml", manifest.format("a") + '[dependencies]\ndep = {version = "1", registry = "own"}')
    user.write("src/main.rs", 'fn main() { println!("{}", dep::WORD); }\n#[test] fn runs() { main() }')
    test = "cargo test -q -- --nocapture >log; grep -o built log; rm -r target"
    files = {"/dep/1.0.0/download": crate}
    return Project(files, test, "cargo fetch", "cargo run -q --offline", ".cargo/registry")


def go(user, url):
    module = "module example.com/dep\n"
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("example.com/dep@v1.0.0/go.mod", module)
        archive.writestr("example.com/dep@v1.0.0/dep.go", 'package dep\nconst Word = "built"\n')
    parts = {"mod": module.encode(), "zip": buffer.getvalue(), "info": {"Version": "v1.0.0"}}
    user.write("go.mod", "module example.com/a\ngo 1.19\nrequire example.com/dep v1.0.0\n")
    user.write(
        "a.go", 'package main\nimport ("fmt"; "example.com/dep")\nfunc main() { fmt.Println(dep.Word) }'
    )
    user.write("a_test.go", 'package main\nimport "testing"\nfunc TestRuns(t *testing.T) { main() }')
    go = "GOSUMDB=off GOFLAGS='-mod=mod -modcacherw' GOPROXY={} go "
    online, offline = go.format(url), go.format("off")
    test = f"{online} test -vet=off >log; grep -o built log"
    files = {f"/example.com/dep/@v/v1.0.0.{suffix}": body for suffix, body in parts.items()}
    return Project(files, test, f"{online} mod download", f"{offline} run .", "go/pkg/mod")


def npm(user, url):
    manifest = {"name": "dep", "version": "1.0.0", "bin": {"dep": "dep.js"}}
    program = '#!/usr/bin/env node\nconsole.log("built")'
    packed = tarball({"package/package.json": json.dumps(manifest), "package/dep.js": program})
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed).digest()).decode()
    version = manifest | {"dist": {"tarball": f"{url}/dep.tgz", "integrity": integrity}}
    user.write(".npmrc", f"registry={url}\naudit=false\nupdate-notifier=false\n")
    user.write("package.json", json.dumps({"scripts": {"test": "dep"}, "dependencies": {"dep": "1.0.0"}}))
    files = {"/dep": {"name": "dep", "versions": {"1.0.0": version}}, "/dep.tgz": packed}
    test = "npm install >log; npm test --silent; rm -r node_modules"
    offline = "npm ci --offline >log; node_modules/.bin/dep"
    return Project(files, test, "npm ci; rm -r node_modules", offline, ".npm")


@pytest.mark.parametrize("write", [cargo, go, npm])
def test_a_project_with_a_dependency(user, backend, needs, serve, write):
    needs(write.__name__)
    registry = serve(Registry)
    project = write(user, f"http://127.0.0.1:{registry.port}")
    registry.files, offline, cache = project.files, project.run_offline, project.cache
    done = user.run_shell(project.test, *backend, "--grant", f"network:localhost:{registry.port}")
    assert succeeded(done) == "built\n" and "discarded" not in done.stderr
    assert registry.seen and not (user.home / cache).exists()

    user.shell(project.fetch)
    assert user.run_shell(offline, *backend).returncode != 0
    assert succeeded(user.run_shell(offline, *backend, "--grant", f"read:~/{cache}")) == "built\n"


def test_cmake_make_and_gcc(user, backend, needs):
    needs("cmake")
    project = "cmake_minimum_required(VERSION 3.20)\nproject(a C)\nenable_testing()\n"
    user.write("CMakeLists.txt", project + "add_executable(a a.c)\nadd_test(NAME a COMMAND a)\n")
    user.write("a.c", '#include <stdio.h>\nint main(void) { puts("built"); }\n')
    script = "cmake -B out . >log; make -s -j2 -C out >log; ctest --test-dir out >log; out/a"
    assert succeeded(user.run_shell(script, *backend)) == "built\n"
