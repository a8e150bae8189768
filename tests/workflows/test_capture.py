"""`with iree_replay.capture(path):` around code that uses `iree.runtime` as applications do."""

import gc
import threading
import weakref

import iree.compiler
import iree.runtime as rt
import numpy as np
import pytest
from iree.compiler.api import Output, Session, Source
from iree.runtime import create_hal_module

import iree_replay
from iree_replay.runtime import transfer
from iree_replay.workflows import jobs
from tests.support import LAYERS, layer_weights, normal, save_safetensors
from tests.workflows.applications import (
    COUNTER,
    FAIL,
    IN_PLACE,
    MATMUL,
    ONES,
    Fenced,
    calls,
    listed,
    load,
    vmfb,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.ireebundle"


def test_state_is_recorded_and_the_source_comes_from_the_compile(path):
    with iree_replay.capture(path):
        binary = iree.compiler.compile_str(COUNTER.read_text(), target_backends=["llvm-cpu"])
        model = rt.load_vm_flatbuffer(binary, driver="local-task")
        got = [model.step(ONES).to_host()[0] for _ in range(2)]
    assert got == [10, 11]
    assert calls(path) == [([[1] * 4], [[10] * 4]), ([[1] * 4], [[11] * 4])]
    contents = jobs.show(path)
    assert contents.dispatch_count == 3 and not contents.limits
    assert list(contents.environment.compile_flags) == [
        "--iree-hal-target-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=generic",
    ]
    report = iree_replay.replay(path, device="local-sync")
    assert (report.verdict, report.tracing_changed_result) == ("match", False)


def test_a_file_compiled_to_a_file_and_mapped_keeps_its_source(path, tmp_path):
    output = str(tmp_path / "counter.vmfb")
    extra = ["--iree-opt-level", "O1", f"--iree-hal-dump-executable-sources-to={tmp_path}"]
    with iree_replay.capture(path):
        iree.compiler.compile_file(
            str(COUNTER), output_file=output, target_backends=["vmvx"], extra_args=extra
        )
        rt.load_vm_flatbuffer_file(output, driver="local-sync").step(ONES)
    contents = jobs.show(path)
    assert contents.dispatches[-1].location.startswith(COUNTER.name)
    assert list(contents.environment.compile_flags) == [
        "--iree-hal-target-backends=vmvx",
        "--iree-opt-level=O1",
    ]


def test_the_compilers_session_api_gives_the_source_too(path):
    with iree_replay.capture(path), Session() as session, Output.open_membuffer() as output:
        session.set_flags("--iree-hal-target-backends=vmvx")
        invocation = session.invocation()
        invocation.parse_source(Source.open_file(session, str(COUNTER)))
        assert invocation.execute()
        invocation.output_vm_bytecode(output)
        rt.load_vm_flatbuffer(bytes(output.map_memory()), driver="local-sync").step(ONES)
    contents = jobs.show(path)
    assert contents.programs[0].has_source and contents.dispatch_count == 2


def test_a_binary_with_no_source_gives_calls_and_says_how_to_get_more(path, caplog):
    with iree_replay.capture(path):
        load(COUNTER).step(ONES)
    assert (len(calls(path)), jobs.show(path).dispatch_count) == (1, 0)
    assert "--source" in caplog.text


def test_a_stock_traced_binary_gives_dispatches_and_its_own_sink_fires_once(path):
    binary, keys = vmfb(COUNTER, "local-task", "--iree-flow-trace-dispatch-tensors"), []
    with iree_replay.capture(path):
        instance, device = rt.VmInstance(), rt.get_device("local-task")
        sink = rt.HalModuleDebugSink(lambda key, views: keys.append(key))
        module = rt.VmModule.copy_buffer(instance, binary)
        # This name was imported before the block began.
        context = rt.VmContext(
            instance, [create_hal_module(instance, device, debug_sink=sink), module]
        )
        rt.FunctionInvoker(context, device, module.lookup_function("step"))(ONES)
    contents = jobs.show(path, whole=True)
    assert (len(keys), contents.dispatch_count) == (4, 2)
    assert contents.tracing_changed_result is None


def test_a_wrong_source_is_not_kept(path, caplog):
    with iree_replay.capture(path, source=MATMUL):
        load(COUNTER).step(ONES)
    assert not jobs.show(path).programs[0].has_source
    assert "is not the source of this binary" in caplog.text


def test_a_source_that_computes_something_else_is_noticed(path, caplog):
    with iree_replay.capture(path, source=LIBRARY.replace("addf", "mulf")):
        load(LIBRARY).twice(ONES)
    assert "the traced build gave other results" in caplog.text
    assert iree_replay.replay(path, device="local-task").verdict == "drift"


@pytest.mark.parametrize("live", [False, True])
def test_a_failure_of_the_traced_build_alone_is_a_warning(path, caplog, live):
    with iree_replay.capture(path, source=LIBRARY.replace("return", FAIL + "return"), live=live):
        assert load(LIBRARY).twice(ONES).to_host()[0] == 2
    assert "only the traced build failed" in caplog.text


def test_a_source_is_read_once_as_the_block_begins(path, tmp_path):
    (source := tmp_path / "model.mlir").write_text(LIBRARY)
    with iree_replay.capture(path, source=source):
        source.unlink()
        load(LIBRARY).twice(ONES)
    assert jobs.show(path).dispatch_count == 1


@pytest.mark.parametrize("live", [False, True])
def test_an_argument_changed_in_place_is_changed_once(path, live):
    with iree_replay.capture(path, source=IN_PLACE, live=live):
        model = load(IN_PLACE)
        held = rt.asdevicearray(rt.get_device("local-task"), ONES)
        for _ in range(2):
            model.main(held, 3 * ONES)
    assert held.to_host().tolist() == [9] * 4
    with iree_replay.open_bundle(path) as bundle:
        assert [np.array(call.changed_arguments[0])[0] for call in bundle.calls] == [3, 9]
        assert [np.array(each.results[0])[0] for each in bundle.dispatches] == [3, 9]


def test_scalars_lists_and_raw_buffers_replay(path):
    source = """
    util.func public @pick(%all: !util.list<!hal.buffer_view>, %at: index, %raw: !hal.buffer)
        -> (!hal.buffer_view, !hal.buffer) {
      %one = util.list.get %all[%at] : !util.list<!hal.buffer_view> -> !hal.buffer_view
      util.return %one, %raw : !hal.buffer_view, !hal.buffer
    }"""
    with iree_replay.capture(path, source=source):
        app = Fenced(source, "pick")
        inputs = listed(listed(app.view([1]), app.view([2])))
        inputs.push_int(1)
        inputs.push_ref(app.view([0]).get_buffer())
        app.context.invoke(app.function, inputs, rt.VmVariantList(2))
    assert calls(path)[0][1] == [[2], [0, 0, 0, 0]]
    assert iree_replay.replay(path, device="local-sync").verdict == "match"


def layers(index):
    config = rt.Config("local-task")
    provider = index.create_provider("model")
    context = rt.SystemContext(config=config)
    context.add_vm_module(rt.create_io_parameters_module(config.vm_instance, provider))
    context.add_vm_module(rt.VmModule.copy_buffer(config.vm_instance, vmfb(LAYERS)))
    return context.modules.module


def test_weights_from_a_file_are_referred_to_and_the_rest_embedded(path, tmp_path):
    file = save_safetensors(tmp_path / "w.safetensors", {"w1": layer_weights()["w1"]})
    with iree_replay.capture(path, source=LAYERS, parameter_policy="reference"):
        index = rt.ParameterIndex()
        index.load(str(file))
        index.add_buffer("w2", layer_weights()["w2"])
        index.add_splat("unused", np.float32([1]), 64)
        layers(index).main(normal(8, 64))
    contents = jobs.show(path)
    assert [(each.count, each.embedded) for each in contents.parameters] == [(1, False), (2, True)]
    assert contents.dispatch_count == 3
    assert iree_replay.replay(path, device="local-task").verdict == "match"


def test_weights_are_embedded_even_if_their_file_is_gone_and_are_not_held_on_to(path, tmp_path):
    file = save_safetensors(tmp_path / "w.safetensors", {"w1": layer_weights()["w1"]})
    with iree_replay.capture(path, source=LAYERS):
        index, array = rt.ParameterIndex(), layer_weights()["w2"]
        index.load(str(file))
        index.add_buffer("w2", array)
        file.unlink()
        layers(index).main(normal(8, 64))
        watched = weakref.ref(array)
        del index, array
        gc.collect()
        rt.Config("local-task")
        assert watched() is None
    assert jobs.show(path).dispatch_count == 3


@pytest.mark.parametrize("live", [False, True])
def test_each_thread_has_its_own_context(path, live):
    def work(step):
        model = load(COUNTER)
        together.wait()
        for _ in range(5):
            model.step(step * ONES)

    together = threading.Barrier(3)
    with iree_replay.capture(path, source=COUNTER, live=live):
        threads = [threading.Thread(target=work, args=[step]) for step in (1, 2, 3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    with iree_replay.open_bundle(path) as bundle:
        last = {call.context: np.array(call.results[0])[0] for call in bundle.calls}
    assert sorted(last.values()) == [14, 19, 24]
    report = iree_replay.replay(path, device="local-task")
    assert (report.verdict, len(report.dispatches), report.not_compared) == ("match", 18, [])


CALLER = """
module @caller {
  func.func private @library.twice(tensor<4xf32>) -> tensor<4xf32>
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = call @library.twice(%x) : (tensor<4xf32>) -> tensor<4xf32>
    %z = arith.mulf %y, %y : tensor<4xf32>
    return %z : tensor<4xf32>
  }
}"""
LIBRARY = """
module @library {
  func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
    %y = arith.addf %x, %x : tensor<4xf32>
    return %y : tensor<4xf32>
  }
}"""


def test_linked_modules_take_their_sources_in_order_and_a_config_may_be_older(path):
    config = rt.Config("local-task")
    modules = [rt.VmModule.copy_buffer(config.vm_instance, vmfb(s)) for s in (LIBRARY, CALLER)]
    with iree_replay.capture(path, source=[LIBRARY, CALLER]):
        rt.load_vm_modules(*modules, config=config)[1].main(ONES)
    report = iree_replay.replay(path, device="local-task")
    assert (report.verdict, len(report.dispatches)) == ("match", 2)


def test_a_module_written_in_python_runs_once_and_is_reported(path, caplog):
    seen = []
    library = rt.PyModuleInterface("library", lambda _: None)
    library.export("twice", "0r_r", lambda _, x: seen.append(1) or x)
    with iree_replay.capture(path, source=CALLER, live=True):
        config = rt.Config("local-task")
        caller = rt.VmModule.copy_buffer(config.vm_instance, vmfb(CALLER))
        rt.load_vm_modules(library.create(), caller, config=config)[1].main(3 * ONES)
    assert seen == [1] and calls(path)[0][1] == [[9] * 4]
    assert "cannot be replayed: its module 'library' is written in Python" in caplog.text


def test_a_call_still_running_when_the_block_ends_is_reported(path, caplog):
    entered, leave = threading.Event(), threading.Event()
    library = rt.PyModuleInterface("library", lambda _: None)
    library.export("twice", "0r_r", lambda _, x: entered.set() or (leave.wait() and x))
    with iree_replay.capture(path):
        config = rt.Config("local-sync")
        caller = rt.VmModule.copy_buffer(config.vm_instance, vmfb(CALLER))
        model = rt.load_vm_modules(library.create(), caller, config=config)[1]
        (thread := threading.Thread(target=model.main, args=[ONES])).start()
        entered.wait()
    leave.set()
    thread.join()
    assert "had not run to its end" in caplog.text


def test_several_devices_are_reported(path, caplog):
    with iree_replay.capture(path):
        instance = rt.VmInstance()
        both = [rt.get_device("local-task", cache=False) for _ in range(2)]
        module = rt.VmModule.copy_buffer(instance, vmfb(LIBRARY))
        rt.VmContext(instance, [rt.create_hal_module(instance, devices=both), module])
    assert "sharded over several devices" in caplog.text


def test_a_context_older_than_the_block_makes_the_bundle_incomplete(path, caplog):
    older = load(COUNTER)
    with iree_replay.capture(path):
        assert older.step(ONES).to_host()[0] == 10
    assert not path.exists() and "its state is unknown" in caplog.text
    with iree_replay.capture(path):
        older.step(ONES)
        load(COUNTER).step(ONES)
    assert iree_replay.replay(path, device="local-task").verdict == "incomplete"


def test_a_refused_call_raises_as_ever_and_is_recorded(path):
    with pytest.raises(ValueError, match="shape"), iree_replay.capture(path, source=COUNTER):
        model = load(COUNTER)
        model.step(ONES)
        model.step(ONES[:2])
    contents = jobs.show(path)
    assert (contents.status, contents.call_count, contents.dispatch_count) == ("failed", 2, 2)
    assert "shape" in contents.failure.message


def test_a_fault_of_ours_stops_the_recording_but_not_the_code(path, caplog, monkeypatch):
    with iree_replay.capture(path):
        model = load(COUNTER)
        model.step(ONES)
        with monkeypatch.context() as patch:
            patch.setattr(transfer, "download", lambda *_: 1 / 0)
            assert model.step(ONES).to_host()[0] == 11
        assert model.step(ONES).to_host()[0] == 12
    assert len(calls(path)) == 1 and "the recording stopped early" in caplog.text
    assert iree_replay.replay(path, device="local-task").verdict == "incomplete"


def test_nothing_stays_patched_and_an_old_file_survives_a_block_that_fails_early(path):
    before = rt.VmContext.invoke, rt.create_hal_module, create_hal_module
    path.write_text("old")
    with pytest.raises(iree_replay.UsageError, match="exists"), iree_replay.capture(path):
        pass
    with pytest.raises(KeyError), iree_replay.capture(path, force=True):
        nested = iree_replay.capture(path, force=True)
        with pytest.raises(iree_replay.UsageError, match="already being captured"), nested:
            pass
        load(COUNTER)["misspelt"]
    assert path.read_text() == "old"
    assert (rt.VmContext.invoke, rt.create_hal_module, create_hal_module) == before


def test_a_run_on_two_devices_names_both(path):
    with iree_replay.capture(path):
        for device in ("local-task", "local-sync"):
            load(IN_PLACE, device)
    assert jobs.show(path).environment.device == "local-task, local-sync"
