//! The command line, the exit status, and the files that the command unpacks.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::support::*;

fn run(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    (output.status.code(), text(&output.stdout), text(&output.stderr))
}

#[test]
fn the_program_gets_its_arguments_and_gives_its_status() {
    for options in [&[][..], &["--error-exitcode", "9"], &["--"]] {
        let script =
            ["sh", "-c", r#"printf '%s|' "$@"; exit 3"#, "sh", "--arch", "a b", "--", "--help"];
        let (code, output, _) = run(gpu_emulate().args(options).args(script));
        assert_eq!((code, &*output), (Some(3), "--arch|a b|--|--help|"));
    }
    let killed = ["sh", "-c", "kill -9 $$"];
    assert_eq!(gpu_emulate().args(killed).status().unwrap().signal(), Some(9));
    assert_eq!(run(gpu_emulate().arg("--error-exitcode=1").args(killed)).0, Some(137));
}

#[test]
fn a_bad_command_line_names_its_cause() {
    for (arguments, status, cause) in [
        (&["no-such-program"][..], 127, "cannot run \"no-such-program\""),
        (&["--error-exitcode=1", "/"], 126, "cannot run \"/\""),
        (&[], 2, "<COMMAND>"),
        (&["--arch=ampere", "true"], 2, "such as sm_80"),
        (&["--error-exitcode=0", "true"], 2, "--error-exitcode"),
        (&["--memory=0", "true"], 2, "--memory"),
    ] {
        let (code, _, errors) = run(gpu_emulate().args(arguments));
        assert!(code == Some(status) && errors.contains(cause), "{arguments:?}: {code:?} {errors}");
    }
}

#[test]
fn a_report_fails_the_command_or_aborts_the_program_only_on_request() {
    if let Some(frees) = case() {
        cu!(cuInit(0));
        made!(cuCtxCreate_v2(0, 0));
        let address = upload(&[0u8]);
        let statuses = Vec::from_iter((0..frees).map(|_| status!(cuMemFree_v2(address))));
        return assert_eq!(statuses, [0, 1][..frees]);
    }
    let status = |options, frees| rerun(options, frees).status;
    assert_eq!(status(&[], 2).code(), Some(0));
    assert_eq!(status(&["--error-exitcode=9"], 1).code(), Some(0));
    assert_eq!(status(&["--error-exitcode=9"], 2).code(), Some(9));
    assert_eq!(status(&["--abort-on-misuse"], 2).signal(), Some(libc::SIGABRT));
    // The report of a grandchild counts, even through a second command that has no options.
    let nested = [
        "--error-exitcode=9",
        "sh",
        "-c",
        r#""$@" 2>/dev/null; true"#,
        "sh",
        env!("CARGO_BIN_EXE_gpu-emulate"),
    ];
    assert_eq!(status(&nested, 2).code(), Some(9));
}

#[test]
fn the_devices_have_the_architecture_and_the_memory_that_are_asked_for() {
    if case().is_some() {
        cu!(cuInit(0));
        let [major, minor] = [75, 76].map(|attribute| made!(cuDeviceGetAttribute(attribute, 1)));
        return assert_eq!((major, minor, made!(cuDeviceTotalMem_v2(0))), (8, 6, 2 << 30));
    }
    for arch in ["sm_86", " SM_86 ", "compute_86", "86", "8.6"] {
        let output = rerun(&["--arch", arch, "--memory", "2"], 0);
        assert!(output.status.success(), "{arch}: {}", text(&output.stderr));
    }
}

#[test]
fn damaged_files_are_unpacked_again_and_a_bad_folder_is_named() {
    let cache = tempfile::tempdir().unwrap();
    let in_cache = |folder: &str, script: &str| {
        run(gpu_emulate()
            .env("XDG_CACHE_HOME", cache.path().join(folder))
            .args(["sh", "-c", script]))
    };
    let library = r#""${LD_LIBRARY_PATH%%:*}/libcuda.so.1""#;
    let (_, size, _) = in_cache("with space", &format!("wc -c < {library}; : > {library}"));
    assert!(size.trim().parse::<usize>().unwrap() > 0);
    assert_eq!(in_cache("with space", &format!("wc -c < {library}")).1, size);

    fs::write(cache.path().join("file"), "").unwrap();
    for (folder, cause) in [("file", "cannot unpack"), ("a:b", "colon")] {
        let (code, _, errors) = in_cache(folder, "true");
        assert!(code == Some(125) && errors.contains(cause) && errors.contains(folder), "{errors}");
    }
}
