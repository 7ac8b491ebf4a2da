//! What a module asks of the driver.

use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Buffer, Device, Error, LaunchConfig, Module, Stream};

use crate::stand_in::{self, Libraries};
use crate::support::*;

const ONE: LaunchConfig = LaunchConfig::new([1; 3], [1; 3]);

async fn load() -> Module {
    let source = r#"__device__ int total = 40;
        extern "C" __global__ void add(int n) { total += n; }
        extern "C" __global__ void peek(int* out) { *out = total; }
        extern "C" __global__ void trap() { __trap(); }"#;
    Module::builder().cuda(source).load(&gpu()).await.unwrap()
}

#[test]
fn one_load_lasts_as_long_as_its_last_handle() {
    stand_in::run(async {
        Buffer::full(1, 1).unwrap().to_vec().await.unwrap();
        gpu().trim().await.unwrap();
        let (live, loads) = (stand_in::live()["module"], stand_in::calls("cuModuleLoadDataEx"));
        let module = load().await;
        let [add, _, _] = ["add", "peek", "add"].map(|name| module.kernel(name).unwrap());
        let total = module.variable::<i32>("total").unwrap();
        assert_eq!(stand_in::calls("nvrtcCompileProgram"), 1);
        assert_eq!(stand_in::calls("cuModuleLoadDataEx") - loads, 1);

        // SAFETY: it touches only `total`.
        unsafe { add.launch(ONE, (2,)) }.unwrap();
        drop((module, add));
        gpu().trim().await.unwrap();
        assert_eq!(total.to_vec().await.unwrap(), [42]);
        drop(total);
        let start = std::time::Instant::now();
        while stand_in::live()["module"] != live {
            assert!(start.elapsed() < stand_in::PATIENCE, "it is never unloaded");
            gpu().trim().await.unwrap();
        }
    });
}

#[test]
fn launches_on_two_streams_do_not_wait_for_each_other() {
    stand_in::run(async {
        let (peek, [held, free]) = (load().await.kernel("peek").unwrap(), streams());
        let mut outs = [&held, &free].map(|it| it.in_scope(|| Buffer::<i32>::zeros(1)).unwrap());
        // SAFETY: it writes one element, and only reads `total`.
        let launch = |out| unsafe { peek.launch(ONE, (out,)) }.unwrap();
        let ([first, second], _gate) = (&mut outs, Gate::hold(&held).unwrap());
        let pending = held.in_scope(|| launch(first));
        free.in_scope(|| launch(second)).await.unwrap();
        assert_eq!(pending.query(), Ok(false));
    });
}

#[test]
fn a_trap_fails_every_use_of_the_module() {
    stand_in::run(async {
        let module = load().await;
        let total = module.variable::<i32>("total").unwrap();
        // SAFETY: it touches no memory.
        unsafe { module.kernel("trap").unwrap().launch(ONE, ()) }.unwrap();
        let read = total.to_vec().await.map(drop);
        let write = total.copy_from_slice(&[1]).await;
        for result in [read, write, module.kernel("add").map(drop)] {
            assert!(matches!(result, Err(Error::DeviceLost { .. })), "{result:?}");
        }
    });
}

#[test]
fn a_failed_write_spoils_a_variable_until_it_is_written_again() {
    stand_in::run(async {
        let (module, [failing, other]) = (load().await, streams());
        let _guard = other.enter();
        let (total, ones) = (module.variable::<i32>("total").unwrap(), Buffer::full(1, 1).unwrap());
        let (peek, mut out) = (module.kernel("peek").unwrap(), Buffer::<i32>::zeros(1).unwrap());
        let cpu = Stream::new(&Device::open("cpu").unwrap()).unwrap();
        fault(&cpu).unwrap();
        failing.wait_stream(&cpu).unwrap();
        let mut lost = Buffer::<i32>::zeros(1).unwrap();
        assert!(failing.in_scope(|| total.copy_to(&mut lost)).unwrap().await.is_err());
        assert_eq!(total.to_vec().await.unwrap(), [40], "a failed read spoils nothing");

        assert!(failing.in_scope(|| total.copy_from(&ones)).unwrap().await.is_err());
        let again = module.variable::<i32>("total").unwrap();
        assert!(matches!(again.to_vec().await, Err(Error::Fault { .. })));
        other.clear_fault().unwrap();
        // SAFETY: it writes one element.
        let launch = unsafe { peek.launch(ONE, (&mut out,)) }.unwrap();
        assert!(matches!(launch.await, Err(Error::Fault { .. })));

        other.clear_fault().unwrap();
        total.copy_from_slice(&[7]).await.unwrap();
        out.fill(0).unwrap();
        // SAFETY: as above.
        unsafe { peek.launch(ONE, (&mut out,)) }.unwrap();
        assert_eq!(out.to_vec().await.unwrap(), [7]);
    });
}

#[test]
fn a_driver_that_cannot_find_variables_says_so() {
    stand_in::run_with(Libraries::Lacking(&["cuModuleGetGlobal_v2"]), async {
        let module = load().await;
        assert!(matches!(module.variable::<i32>("total"), Err(Error::Unsupported { .. })));
        // SAFETY: it touches only `total`.
        unsafe { module.kernel("add").unwrap().launch(ONE, (2,)) }.unwrap().await.unwrap();
    });
}

#[test]
fn a_module_without_kernels_has_its_variables() {
    stand_in::run(async {
        let module = Module::builder().cuda("__device__ int v = 7;").load(&gpu()).await.unwrap();
        assert_eq!(module.variable::<i32>("v").unwrap().to_vec().await.unwrap(), [7]);
    });
}
