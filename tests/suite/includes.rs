//! The user's own headers on disk, and how the kernel cache follows them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use gpu_futures::{Kernel, KernelBuilder, Result};

use crate::kernel_cache::{COMPILED, FROM_DISK, FROM_MEMORY, cost, fresh};
use crate::support::{SM_90, skips_without_headers, skips_without_real_nvrtc, this_program};

/// A folder for headers, in the process that should run the test.
async fn folder() -> Option<PathBuf> {
    if skips_without_real_nvrtc().await { None } else { Some(fresh().await?.join("héaders here")) }
}

fn write(folder: &Path, name: &str, text: &str) {
    fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    fs::write(folder.join(name), text).unwrap();
}

/// The headers define `V`, which ends the kernel's name.
fn kernel(includes: &str) -> KernelBuilder {
    let name = "#define JOIN(a, b) a##b\n#define NAME(v) JOIN(value_, v)";
    Kernel::builder("k").cuda(format!("{includes}\n{name}\n__global__ void NAME(V)() {{}}"))
}

/// The kernel is compiled once, and sees this `V`.
async fn assert_miss(kernel: &KernelBuilder, value: u32) -> Result<()> {
    assert_eq!(cost(kernel.compile(SM_90)).await, COMPILED, "{value}");
    assert_eq!(cost(kernel.compile(SM_90)).await, FROM_MEMORY, "{value}");
    let (cubin, name) = (kernel.compile(SM_90).await?, format!("value_{value}v"));
    assert!(cubin.windows(name.len()).any(|it| it == name.as_bytes()), "{value}");
    Ok(())
}

#[tokio::test]
async fn a_second_start_compiles_nothing() {
    const SECOND: &str = "GPU_FUTURES_TEST_SECOND_START";
    let is_second = env::var_os(SECOND).is_some();
    if !is_second && skips_without_headers().await {
        return;
    }
    let Some(folder) = folder().await else { return };
    write(&folder, "v.h", "#include <cuda_fp16.h>\n#define V 1");
    for includes in ["// #include <absent.h>\n#define V 1", "#include <stdint.h>\n#include \"v.h\""]
    {
        let expected = if is_second { FROM_DISK } else { COMPILED };
        let kernel = kernel(includes).include_dir(&folder);
        assert_eq!(cost(kernel.compile(SM_90)).await, expected, "{includes}");
    }
    if !is_second {
        let mut again = this_program();
        assert!(again.args(env::args().skip(1)).env(SECOND, "1").status().unwrap().success());
    }
}

#[tokio::test]
async fn a_change_to_a_deep_header_is_a_miss() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    write(&folder, "a.h", "#pragma once\n#include \"sub/b.h\"");
    write(&folder, "sub/b.h", "#include \"../a.h\"\n#include \"deep/c.h\"");
    let kernel = kernel("#include <a.h>").include_dir(&folder);
    for value in [1, 2] {
        write(&folder, "sub/deep/c.h", &format!("#define V {value}"));
        assert_miss(&kernel, value).await?;
    }
    write(&folder, "sub/deep/c.h", "#define V 1");
    write(&folder, "unrelated.h", "");
    assert_eq!(cost(kernel.compile(SM_90)).await, FROM_MEMORY);
    Ok(())
}

#[tokio::test]
async fn a_header_that_appears_or_shadows_another_is_a_miss() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    let [first, second] = ["first", "second"].map(|name| folder.join(name));
    let optional = kernel("#if __has_include(<v.h>)\n#include <v.h>\n#else\n#define V 0\n#endif");
    let optional = optional.include_dir(&first).include_dir(&second);
    assert_miss(&optional, 0).await?;
    write(&second, "v.h", "#define V 1");
    assert_miss(&optional, 1).await?;
    write(&first, "v.h", "#define V 2");
    assert_miss(&optional, 2).await?;
    assert_miss(&optional.header("v.h", "#define V 3"), 3).await?;

    let supplied = kernel("#include <float.h>\n#define V FLT_DIG").include_dir(&first);
    assert_miss(&supplied, 6).await?;
    write(&first, "float.h", "#define FLT_DIG 7");
    assert_miss(&supplied, 7).await
}

#[tokio::test]
async fn one_name_can_mean_a_file_of_the_user_s_and_a_supplied_one() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    write(&folder, "lib/all.h", "#include \"float.h\"");
    write(&folder, "lib/float.h", "#include <float.h>\n#define V FLT_MANT_DIG");
    assert_miss(&kernel("#include <lib/all.h>").include_dir(&folder), 24).await
}

#[tokio::test]
async fn headers_may_have_a_byte_order_mark_and_windows_line_ends() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    write(&folder, "sub/a.h", "\u{feff}#pragma once\r\n#include \\\r\n\"b.h\"\r\n");
    write(&folder, "sub/b.h", "#include \"c.h\"\r\n");
    let kernel = kernel("\u{feff}#include \"sub/a.h\"\r").include_dir(&folder);
    for value in [1, 2] {
        write(&folder, "sub/c.h", &format!("\u{feff}#define V \\\r\n{value}\r\n"));
        assert_miss(&kernel, value).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_header_s_name_may_have_accents() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    write(&folder, "défini.h", "#define V 1");
    assert_miss(&kernel(" # include \"défini.h\"").include_dir(&folder), 1).await?;
    assert_miss(&kernel("#include <défini.h>").header("défini.h", "#define V 2"), 2).await
}

#[tokio::test]
async fn nothing_before_an_include_hides_it_from_the_cache() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    for includes in [
        "#if 0\n#error we've moved to src/*.cu\n#endif\n#include <v.h>\n/* */",
        "#define WANT 1 || 1\n#if WANT && !defined(__CUDACC_RTC__)\n#include <v.h>\n#endif",
    ] {
        for value in [1, 2] {
            write(&folder, "v.h", &format!("#define V {value}"));
            assert_miss(&kernel(includes).include_dir(&folder), value).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_source_that_names_a_header_by_a_macro_is_compiled_each_time() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    write(&folder, "v.h", "#include <float.h>\n#define V FLT_DIG");
    let kernel = kernel("#include HEADER").option("-DHEADER=<v.h>").include_dir(&folder);
    for _ in 0..2 {
        assert_eq!(cost(kernel.compile(SM_90)).await, COMPILED);
    }
    Ok(())
}

#[tokio::test]
async fn the_working_directory_is_searched_only_if_it_is_named() -> Result<()> {
    let Some(folder) = folder().await else { return Ok(()) };
    write(&folder, "named/config.h", "#define V 1");
    write(&folder, "stray/config.h", "#define V 2");
    // The test has a process of its own.
    env::set_current_dir(folder.join("stray")).unwrap();
    let direct = kernel("#include \"config.h\"");
    let through_a_header = kernel("#include \"a.h\"").header("a.h", "#include \"config.h\"");
    for kernel in [direct.clone(), through_a_header, kernel("").option("--pre-include=config.h")] {
        assert!(kernel.compile(SM_90).await.unwrap_err().to_string().contains("`include_dir`"));
        assert_miss(&kernel.include_dir(folder.join("named")), 1).await?;
    }
    assert_miss(&direct.include_dir("."), 2).await
}
