"""Sandbox.snapshot() and restore()."""

from support.account import SECRET, succeeded


def test_a_restore_puts_back_the_files_and_leaves_the_guards(account, needs):
    needs("git")
    account.shell("git init -q; echo old > file; echo old > ../single")
    account.write(".env", f"KEY={SECRET}\n")
    account.check("""
        single = Path("../single").resolve()
        with agent_run.Sandbox(profile="coding", grants=[f"write:{single}"]) as box:
            def sh(script):
                return box.exec(["sh", "-ec", script])

            first = box.snapshot()
            script = f"echo new | tee file added {single}; git config branch.a.merge refs/heads/a"
            assert sh(script).exit_code == 0
            second = box.snapshot()
            Path(".env").write_text("KEY=rotated")
            for _ in range(2):
                box.restore(first)
                seen = sh(f"ls; cat file {single}; git config branch.a.merge")
                assert seen.stdout == b"file\\nold\\nold\\n"
                assert sh("cat .env").stdout == b"" and Path(".env").read_text() == "KEY=rotated"
                assert sh("touch .git/hooks/pre-commit").exit_code and sh("rm .git/config").exit_code
                box.restore(second)
                assert sh("cat added; git config branch.a.merge").stdout == b"new\\nrefs/heads/a\\n"
            with agent_run.Sandbox(profile="coding") as other:
                with pytest.raises(agent_run.PolicyError, match=box.run_id):
                    other.restore(first)
            with pytest.raises(agent_run.PolicyError, match="not a snapshot"):
                box.restore(first.id)
        with pytest.raises(agent_run.SandboxClosed):
            box.restore(first)
    """)


def test_a_restore_is_logged_and_can_be_undone(me):
    me.check("""
        with agent_run.Sandbox(profile="coding") as box:
            empty = box.snapshot()
            Path("mine").write_text("kept")
            box.restore(empty)
    """)
    (logged,) = me.events("--type", "undone")
    assert not (me.workspace / "mine").exists()
    succeeded(me.ctl("undo", logged["undo"]))
    assert (me.workspace / "mine").read_text() == "kept"


def test_background_processes_rest_meanwhile_and_then_go_on(me, backend):
    me.check(f"""
        from agent_run._state.snapshots.snapshots import Snapshots

        def watched(call):
            def wrapper(*arguments, **keywords):
                size = os.path.getsize("ticks")
                time.sleep(0.1)
                assert os.path.getsize("ticks") == size
                return call(*arguments, **keywords)
            return wrapper

        Snapshots.take, Snapshots.undo = watched(Snapshots.take), watched(Snapshots.undo)

        async def main():
            box = agent_run.AsyncSandbox(profile="coding", isolation={backend[1]!r}, snapshot=True)
            async with box:
                loop = "for i in $(seq 2000); do echo >> ticks; sleep 0.01; done"
                await box.exec(["sh", "-c", f"touch ticks; ({{loop}}) > /dev/null 2>&1 &"])
                first, second = await asyncio.gather(box.snapshot(), box.snapshot())
                await box.write_file("added", "new")
                await box.restore(first)
                assert first != second and os.listdir() == ["ticks"]
                size = os.path.getsize("ticks")
                until(lambda: os.path.getsize("ticks") > size)
            ctl("undo", box.run_id)
            assert os.listdir() == []

        asyncio.run(main())
    """)


def test_a_caller_that_dies_leaves_it_running_and_a_kill_does_not_wait(me):
    me.check("""
        from agent_run._state.snapshots.snapshots import Snapshots

        box = agent_run.Sandbox(profile="coding")
        take = Snapshots.take
        if (child := os.fork()) == 0:
            Snapshots.take = lambda *arguments, **keywords: os._exit(7)
            box.snapshot()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert box.exec(["true"]).exit_code == 0

        def killed_meanwhile(*arguments, is_unwanted):
            assert not is_unwanted()
            ctl("kill", box.run_id)
            assert is_unwanted()
            raise agent_run.Error("interrupted")

        Snapshots.take = killed_meanwhile
        with pytest.raises(agent_run.SandboxClosed, match="user-killed"):
            box.snapshot()
        box.close()
    """)
