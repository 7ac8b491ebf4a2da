//! Kernels and variables by their C++ names, in the cubins of NVIDIA's NVRTC and in PTX.

use gpu_futures::{Error, Kernel, LaunchConfig, Module, Target, kernel_cache};

use crate::stand_in::{self, Libraries};
use crate::support::*;

/// The size of its parameter tells each kernel from its namesakes.
const SOURCE: &str = r#"
    typedef short half_word;
    __global__ void scale(char) {}
    namespace ns {
        __constant__ float table[5];
        __global__ void scale(short) {}
    }
    namespace { __global__ void hidden(int) {} }
    static __device__ int counter;
    __global__ void fill(int n) { counter = n; }
    __global__ void fill(const unsigned* __restrict__) {}
    template <class T> __global__ void twice(T) {}"#;

#[track_caller]
fn parameter_size(kernel: &Kernel) -> usize {
    let config = LaunchConfig::for_len(1);
    // SAFETY: the launch is refused, since no parameter has three bytes.
    let error = unsafe { kernel.launch(config, (gpu_futures::ByValue([0u8; 3]),)) }.unwrap_err();
    error.to_string().rsplit(' ').next().unwrap().parse().unwrap()
}

fn with_real_nvrtc(test: impl Future<Output = ()>) {
    stand_in::run_with(Libraries::RealNvrtc, async {
        if !skips_without_nvrtc().await {
            test.await;
        }
    });
}

#[test]
fn names_are_found_after_a_compile_and_after_either_kind_of_hit() {
    with_real_nvrtc(async {
        let (folder, before) = (tempfile::tempdir().unwrap(), kernel_cache::stats().compiles);
        kernel_cache::set_directory(Some(folder.path().to_owned()));
        for memory_limit in [1 << 20, 1 << 20, 0] {
            kernel_cache::set_memory_limit(memory_limit);
            for (name, size) in [("ns::scale", 2), ("twice<double>", 8), ("twice<half_word>", 2)] {
                let kernel = Kernel::builder(name).cuda(SOURCE).load(&gpu()).await.unwrap();
                assert_eq!((kernel.name(), parameter_size(&kernel)), (name, size));
            }
        }
        let stats = kernel_cache::stats();
        assert_eq!([stats.compiles - before, stats.memory_hits, stats.disk_hits], [3; 3]);

        let builder = Kernel::builder("twice<half_word>").cuda(SOURCE);
        let shipped = builder.compile(Target::Cuda { major: 9, minor: 0 }).await.unwrap();
        assert_eq!(parameter_size(&builder.cubin(shipped).load(&gpu()).await.unwrap()), 2);
    });
}

#[test]
fn a_module_knows_namespaces_overloads_and_variables() {
    with_real_nvrtc(async {
        let builder = Module::builder().cuda(SOURCE).instantiate("twice<int>");
        let module = builder.load(&gpu()).await.unwrap();
        for (name, size) in [
            ("scale", 1),
            ("::ns :: scale", 2),
            ("_ZN2ns5scaleEs", 2),
            ("hidden", 4),
            ("twice<int>(int)", 4),
            ("fill(int)", 4),
            ("fill(unsigned int const*)", 8),
            ("fill(const unsigned *__restrict__)", 8),
        ] {
            assert_eq!(parameter_size(&module.kernel(name).unwrap()), size, "{name}");
        }
        let Err(Error::Ambiguous { candidates, .. }) = module.kernel("fill") else { panic!() };
        assert_eq!(candidates, ["fill(int)", "fill(unsigned int const*)"]);

        let len = |name| module.variable::<f32>(name).map(|variable| variable.len());
        assert_eq!((len("ns::table"), len("counter")), (Ok(5), Ok(1)));
        let Err(Error::VariableNotFound { known, .. }) = len("table") else { panic!() };
        assert_eq!(known, ["counter", "ns::table"]);
    });
}

#[test]
fn an_unknown_name_is_kept_as_it_was_given_and_lists_the_entry_points() {
    with_real_nvrtc(async {
        let listing = "are: fill(int); fill(unsigned int const*); hidden; ns::scale; scale.";
        for name in
            ["scael", "twice", "fill(char)", "twice< no_type >", "thrice<int>(int)", "a\nb", ""]
        {
            let error = Kernel::builder(name).cuda(SOURCE).load(&gpu()).await.unwrap_err();
            assert!(
                matches!(&error, Error::EntryNotFound { kernel, .. } if kernel == name),
                "{error}"
            );
            let text = error.to_string();
            assert!(text.contains(listing) && text.contains("extern \"C\""), "{text}");
        }
        let builder = Module::builder().cuda(SOURCE).instantiate("twice<char>");
        let error = builder.instantiate("twice<int, int>").load(&gpu()).await.unwrap_err();
        assert!(
            matches!(error, Error::EntryNotFound { kernel, .. } if kernel == "twice<int, int>")
        );
        let two_lines = Kernel::builder("twice<int>;\n#error").cuda(SOURCE).load(&gpu()).await;
        assert!(matches!(two_lines, Err(Error::Invalid { .. })));
    });
}

#[test]
fn ptx_has_cpp_names_and_each_error_keeps_its_own_listing() {
    stand_in::run(async {
        let load = async |name, symbol| {
            let ptx =
                format!(".version 8.0\n.target sm_90\n.entry {symbol}(.param .u32 x) {{ ret; }}");
            Kernel::builder(name).ptx(ptx).load(&gpu()).await
        };
        let (twice, scale) = ("_Z5twiceIfEvT_", "_ZN2ns5scaleEi");
        assert_eq!(parameter_size(&load("twice<float>", twice).await.unwrap()), 4);
        let errors = [load("k", twice).await.unwrap_err(), load("k", scale).await.unwrap_err()];
        assert!(errors[0].to_string().contains("are: twice<float>."), "{}", errors[0]);
        assert!(errors[1].to_string().contains("are: ns::scale."), "{}", errors[1]);
    });
}
