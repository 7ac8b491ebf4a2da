//! The HIP back end: against AMD's real libraries without a GPU, and on the HIP face of the stand-in.
//!
//! These tests need ROCm, which is large, so they are `#[ignore]`d. With `ROCM_PATH` set:
//!
//!     cargo test --all-features --test hip -- --ignored

mod libraries;
#[cfg(target_os = "linux")]
mod runtime;

use gpu_futures::{Error, Target};

#[test]
fn a_target_is_parsed_from_its_name() {
    for name in ["host", "sm_90", "sm_120", "gfx90a", "gfx942", "gfx1100"] {
        assert_eq!(name.parse::<Target>().unwrap().to_string(), name);
    }
    let mi200 = Target::Hip { major: 9, minor: 0, stepping: 10 };
    assert_eq!(" GFX90A:sramecc+:xnack-\r\n".parse(), Ok(mi200));
    assert_eq!("SM_86".parse(), Ok(Target::Cuda { major: 8, minor: 6 }));
    for name in [
        "",
        "gfx",
        "gfx94",
        "gfx+942",
        "gfx942 -O0",
        "gfx9é2",
        "gfx11-generic",
        "sm_9",
        "sm_90a",
        "942",
    ] {
        assert!(matches!(name.parse::<Target>(), Err(Error::Invalid { .. })), "{name}");
    }
}
