//! Builds the shared libraries that the command carries within itself.
//!
//! `cargo install` installs only programs, and stable Cargo cannot depend on a shared library. So this
//! script runs Cargo on `driver/`, and writes `files.rs`, which includes the results.

use std::error::Error;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use elf::ElfBytes;
use elf::endian::AnyEndian;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const DRIVER: &str = "libgpu_emulate_driver.so";
const FRONT: &str = "libgpu_emulate_front.so";

/// NVIDIA's libraries, each with the prefix of its functions and with its major versions, newest
/// first. A function belongs to the first library whose prefix it has.
const LIBRARIES: [(&str, &str, &[u32]); 6] = [
    ("cublasLt", "cublasLt", &[13, 12, 11]),
    ("cublas", "cublas", &[13, 12, 11]),
    ("curand", "curand", &[10]),
    ("cuda", "cu", &[1]),
    ("nvrtc", "nvrtc", &[13, 12]),
    ("nccl", "nccl", &[2]),
];

fn main() -> Result {
    for input in ["driver", "../ptx", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let driver = build_driver(&out)?;
    let mut links = String::new();
    let mut files = vec![(format!("lib/{DRIVER}"), driver.clone())];
    files.push((format!("lib/{FRONT}"), build_front(&out, &driver)?));
    let mut functions = exported_functions(&fs::read(&driver)?)?;
    for (library, prefix, majors) in LIBRARIES {
        let own = Vec::from_iter(functions.extract_if(.., |name| name.starts_with(prefix)));
        let stub = build_stub(&out, &format!("lib{library}.so.{}", majors[0]), &own)?;
        files.push((format!("stubs/lib/lib{library}.so"), stub));
        for suffix in majors.iter().map(|major| format!(".{major}")).chain([String::new()]) {
            write!(links, "(\"lib/lib{library}.so{suffix}\", {FRONT:?}),")?;
        }
    }

    let (mut entries, mut hasher) = (String::new(), DefaultHasher::new());
    for (name, path) in &files {
        (name, fs::read(path)?).hash(&mut hasher);
        write!(entries, "({name:?}, include_bytes!({path:?})),")?;
    }
    let code = format!(
        "const DRIVER: &str = {DRIVER:?};
         const FILES: &[(&str, &[u8])] = &[{entries}];
         const LINKS: &[(&str, &str)] = &[{links}];
         const HASH: u64 = {};",
        hasher.finish()
    );
    Ok(fs::write(out.join("files.rs"), code)?)
}

fn run(command: &mut Command) -> Result {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
}

fn build_driver(out: &Path) -> Result<PathBuf> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--locked", "--manifest-path", "driver/Cargo.toml", "--target", &target]);
    cargo.args((profile == "release").then_some("--release")).arg("--target-dir").arg(out);
    // The library keeps threads and exit handlers, so it must never be unloaded.
    cargo.args(["--", "-Clink-arg=-Wl,-z,nodelete", "-Cstrip=debuginfo"]);
    // The library is loaded into programs that are not linted or sanitized as this build may be.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", "");
    // A shared build directory would be locked by the build that runs this script.
    run(cargo.env("CARGO_BUILD_BUILD_DIR", out))?;
    Ok(out.join(target).join(profile).join(DRIVER))
}

fn exported_functions(library: &[u8]) -> Result<Vec<String>> {
    let file = ElfBytes::<AnyEndian>::minimal_parse(library).map_err(|it| it.to_string())?;
    let (symbols, names) = file.dynamic_symbol_table().ok().flatten().ok_or("no symbols")?;
    let defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
    Ok(defined.filter_map(|it| Some(names.get(it.st_name as usize).ok()?.to_owned())).collect())
}

/// Returns a command that compiles `source` to the shared library `file`.
fn shared_library(file: &Path, source: &str) -> Result<Command> {
    let source_file = file.with_extension("c");
    fs::write(&source_file, source)?;
    let mut command = cc::Build::new().debug(false).try_get_compiler()?.to_command();
    command.arg("-shared").arg(source_file).arg("-o").arg(file);
    Ok(command)
}

/// Builds the library that a program finds under NVIDIA's names. It has no code, and depends on the
/// driver. It defines NVIDIA's symbol versions, or else the loader would warn about each program that
/// was linked against NVIDIA's libraries.
fn build_front(out: &Path, driver: &Path) -> Result<PathBuf> {
    let mut versions = String::new();
    for (library, _, majors) in LIBRARIES {
        majors.iter().try_for_each(|major| writeln!(versions, "lib{library}.so.{major} {{}};"))?;
    }
    let (file, script) = (out.join(FRONT), out.join("versions.map"));
    fs::write(&script, versions)?;
    let mut command = shared_library(&file, "")?;
    command.args(["-Xlinker", "--version-script", "-Xlinker"]).arg(script);
    command.arg("-L").arg(driver.parent().ok_or("no folder")?);
    // The old kind of tag makes the loader take the driver beside this file, ahead of any other.
    command.arg("-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN");
    run(command.arg(format!("-l:{DRIVER}")))?;
    Ok(file)
}

/// Builds a library that is only for the linker. A program that is linked against it asks for
/// NVIDIA's library by its usual name, and so runs on a GPU too.
fn build_stub(out: &Path, name: &str, functions: &[String]) -> Result<PathBuf> {
    let source = String::from_iter(functions.iter().map(|it| format!("void {it}(void) {{}}\n")));
    let file = out.join(name);
    run(shared_library(&file, &source)?.arg(format!("-Wl,-soname,{name}")))?;
    Ok(file)
}
