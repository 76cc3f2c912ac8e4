"""A loop that runs outside its sandbox: check, report and effect. Each snippet runs as the account."""


def test_check_raises_for_each_way_of_ending(account):
    account.check("""
        from agent_run import SandboxClosed, SwitchedOff, switch

        for end, error, words in (
            (lambda box: box.close(), SandboxClosed, "exited"),
            (lambda box: box.stop(reason="enough"), SandboxClosed, "user-killed: enough"),
            (lambda box: switch.off(tenant="acme", reason="bad"), SwitchedOff, "toggle-killed: bad"),
        ):
            with agent_run.Sandbox(tenant="acme") as box:
                switch.off(tenant="other")
                switch.off(drain=True)
                box.check()
                switch.on()
                end(box)
                switch.on(tenant="acme")
                for call in (box.check, box.report, box.effect("act").__enter__):
                    with pytest.raises(error, match=words):
                        call()
    """)


def test_check_does_not_need_the_supervisor(account):
    account.check("""
        with agent_run.Sandbox() as box:
            (run,) = json.loads(ctl("ps", "--json"))
            os.kill(run["supervisor_pid"], signal.SIGSTOP)
            try:
                box.check()
                agent_run.switch.off()
                with pytest.raises(agent_run.SwitchedOff):
                    box.check()
            finally:
                os.kill(run["supervisor_pid"], signal.SIGKILL)
    """)


def test_check_waits_out_a_pause(account):
    account.check("""
        async def main():
            async with agent_run.AsyncSandbox() as box:
                await box.pause()
                checked = asyncio.create_task(box.check())
                assert not (await asyncio.wait([checked], timeout=0.3))[0]
                await box.unpause()
                await checked

        asyncio.run(main())
    """)


def test_reports_show_in_ps_and_spend_the_budget(account):
    account.check("""
        import logging
        from agent_run.guest import Refused

        logging.disable()  # the warning that a budget is nearly spent
        with agent_run.Sandbox(budget={"tokens": 1000}) as box:
            box.report(turns=1, tokens=1000, usd=0.25)
            box.check()
            assert b"1 turn, 1,000 tokens, $0.25" in ctl("ps")
            assert json.loads(ctl("ps", "--json"))[0]["spent"]["tokens"] == 1000
            with pytest.raises(Refused, match="tokens"):
                box.report(tokens=-1)
            box.report(tokens=1)
            with pytest.raises(agent_run.SandboxClosed, match="limit-exceeded.*tokens=1000"):
                box.check()
    """)
    (run,) = account.ps("-a")
    assert (run["outcome"], run["spent"]) == ("limit-exceeded", {"turns": 1, "tokens": 1001, "usd": 0.25})


def test_effects_are_as_in_a_run(account):
    account.check("""
        import logging
        from agent_run.guest import UnknownEffect

        logging.disable()
        with agent_run.Sandbox(budget={"tool:mail": 1}) as box:
            with box.effect("create", key="a", compensate=["true"]) as effect:
                effect.result = {"id": 7}
            with box.effect("create", key="a") as effect:
                assert (effect.already_done, effect.result) == (True, {"id": 7})
            with pytest.raises(TimeoutError), box.effect("create", key="b"):
                raise TimeoutError
            with pytest.raises(UnknownEffect), box.effect("create", key="b"):
                pass
            with box.effect("create", key="b", check=lambda: True) as effect:
                assert effect.already_done
            mail = box.effect("mail")(lambda: "sent")
            assert mail() == "sent"
            with pytest.raises(agent_run.SandboxClosed, match="tool:mail=1"):
                mail()
    """)
    (run,) = account.ps("-a")
    effects = account.ctl_json("effects", run["id"])
    assert [(one["name"], one["state"]) for one in effects] == [("create", "done")] * 2 + [("mail", "done")]


def test_tier_3_waits_for_a_person_and_off_parks_it(account):
    account.check("""
        from agent_run.guest import Refused

        def waiting():
            return json.loads(ctl("effects", "--json"))

        async def main():
            box, sent = agent_run.AsyncSandbox(), []

            async def send(to):
                async with box.effect("send", tier=3, detail=to):
                    sent.append(to)

            async def ask(to):
                task = asyncio.create_task(send(to))
                await asyncio.to_thread(until, waiting)
                assert to not in sent
                return task, waiting()[0]["id"]

            task, effect = await ask("ada")
            ctl("approve", effect)
            await task
            task, effect = await ask("bob")
            ctl("deny", effect)
            with pytest.raises(Refused) as refused:
                await task
            assert refused.value.code == "denied"
            task, _ = await ask("eve")
            await agent_run.switch.aoff()
            with pytest.raises(agent_run.SwitchedOff):
                await task
            assert sent == ["ada"]
            await box.close()

        asyncio.run(main())
    """)
    (run,) = account.ps("-a")
    assert [one["state"] for one in account.ctl_json("effects", run["id"])] == ["done", "failed", "parked"]


def test_a_stop_waits_for_an_effect_and_a_kill_leaves_it_unknown(account):
    account.check("""
        import logging
        from concurrent.futures import ThreadPoolExecutor

        def is_stopping():
            try:
                box.check()
            except agent_run.SandboxClosed:
                return True

        logging.disable()
        with agent_run.Sandbox(grace=4) as box, ThreadPoolExecutor() as pool:
            with box.effect("finished"):
                pool.submit(box.stop, grace=60)
                until(is_stopping)
            box.kill()
        with agent_run.Sandbox() as box, pytest.raises(agent_run.SandboxClosed):
            with box.effect("cut-short"):
                box.kill()
    """)
    states = [account.ctl_json("effects", run["id"])[0]["state"] for run in account.ps("-a")]
    assert states == ["done", "unknown"]


def test_a_sandbox_that_only_reports_is_signalled_at_once(account):
    """Were it warned first, this stop would wait for half of the hour."""
    account.check("""
        with agent_run.Sandbox() as box:
            box.report(turns=1)
            box.stop(grace="1h")
    """)


def test_a_sandbox_is_not_idle_during_an_effect(account):
    account.check("""
        with agent_run.Sandbox(idle_timeout=1.5) as box:
            with box.effect("slow"):
                time.sleep(2)
                box.check()
    """)


def test_an_approval_does_not_outlast_a_pause_or_a_stop(account):
    """The event loop is held up while the approval waits in its socket."""
    account.check("""
        def state():
            return [one["state"] for one in json.loads(ctl("effects", box.run_id, "--json"))][-1:]

        async def send():
            async with box.effect("send", tier=3):
                sent.append(True)

        async def approved(*, after=None):
            task = asyncio.create_task(send())
            await asyncio.to_thread(until, lambda: state() == ["awaiting-approval"])
            if after:
                await after()
            ctl("approve", json.loads(ctl("effects", "--json"))[0]["id"])
            until(lambda: state() == ["started"])
            return task

        async def main():
            async with box:
                task = await approved(after=box.pause)
                await asyncio.wait([task], timeout=0.3)
                assert not sent
                await box.unpause()
                await task
                task = await approved()
                agent_run.switch.off()
                with pytest.raises(agent_run.SwitchedOff):
                    await task
                assert sent == [True]

        import logging

        logging.disable()
        box, sent = agent_run.AsyncSandbox(), []
        asyncio.run(main())
    """)


def test_the_callers_spending_adds_to_the_commands(account):
    """Of what is metered and what a command reports, the larger counts. The caller's calls are others."""
    account.check("""
        from agent_run._state.live import spending
        from agent_run._state.store import Store

        ctl("budget", "set", "tokens=1000/1d")
        with agent_run.Sandbox() as box, Store() as store:
            box.report(tokens=5)
            files = store.runs[box.run_id]
            quota = spending.Quota(files.tally, files.fifo, (), store.standing, ("any",))
            with spending.changing([quota]) as tallies:
                spending.charge(tallies, {"tokens": 100})  # as the proxy does
            box.report(tokens=30)
            assert json.loads(ctl("ps", "--json"))[0]["spent"] == {"tokens": 135}
            assert store.budgets.all()[0].fields()["spent"] == 135
    """)


def test_a_call_that_outlasts_its_sandbox_counts_in_a_standing_budget(account):
    account.check("""
        from agent_run._state.store import Store

        for tenant in ("acme", "other"):
            ctl("budget", "set", "--tenant", tenant, "tokens=100/1d")
        with agent_run.Sandbox(tenant="acme") as box:
            box.report(tokens=30)
            box.kill()
            with pytest.raises(agent_run.SandboxClosed):
                box.report(tokens=80)
        with Store() as store:
            assert [found.fields()["spent"] for found in store.budgets.all()] == [110, 0]
    """)
