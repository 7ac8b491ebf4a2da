//! Starting the program on the stand-in.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use gpu_emulate::{Installation, Nvrtc, find_hiprtc};

use crate::OWN_FAILURE;
use crate::options::Options;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no cache folder to unpack the driver into. Set XDG_CACHE_HOME")]
    NoCache,
    #[error("cannot unpack the driver into {0:?}: {1}. Set XDG_CACHE_HOME to another folder")]
    Unpack(PathBuf, io::Error),
    #[error(
        "the loader cannot search {0:?}, which has a colon in it. Set XDG_CACHE_HOME to another folder"
    )]
    Colon(PathBuf),
    #[error("cannot collect the reports in a temporary file: {0}")]
    Reports(io::Error),
    #[error("cannot run {0:?}: {1}")]
    Start(OsString, io::Error),
}

impl Error {
    /// Returns the exit status. A program that does not start gets the status that a shell gives it.
    pub fn status(&self) -> u8 {
        match self {
            Self::Start(_, error) if error.kind() == ErrorKind::NotFound => 127,
            Self::Start(..) => 126,
            _ => OWN_FAILURE,
        }
    }
}

/// Returns the exit status, unless the program has taken the place of this process.
pub fn run(options: &Options) -> Result<u8, Error> {
    let mut command = prepare(options)?;
    let cannot_start = |error| Error::Start(options.command[0].clone(), error);
    let Some(on_report) = options.error_exitcode else { return Err(cannot_start(command.exec())) };

    let reports = tempfile::NamedTempFile::new().map_err(Error::Reports)?;
    command.env("GPU_EMULATE_REPORTS", std::path::absolute(&reports).map_err(Error::Reports)?);
    // SAFETY: the closure makes one system call, which is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(end_with_parent) };
    let status = command.status().map_err(cannot_start)?;
    let reports = fs::read_to_string(reports).map_err(Error::Reports)?;
    match reports.lines().filter(|line| line.starts_with("gpu-emulate: ")).count() {
        0 => return Ok(status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8),
        1 => eprintln!("gpu-emulate: 1 report"),
        count => eprintln!("gpu-emulate: {count} reports"),
    }
    Ok(on_report)
}

/// Makes the program end when this command is killed, as it would without the command in between.
fn end_with_parent() -> io::Result<()> {
    // SAFETY: this option takes a signal's number, and no pointer.
    let failed =
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn prepare(options: &Options) -> Result<Command, Error> {
    let (nvrtc, cache) =
        (Nvrtc::find(), dirs::cache_dir().ok_or(Error::NoCache)?.join("gpu-emulate"));
    let installation =
        Installation::new(&cache, nvrtc.as_ref()).map_err(|it| Error::Unpack(cache, it))?;

    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).env("GPU_EMULATE", "1");
    let folders = options
        .hip
        .then(|| installation.hip_libraries())
        .into_iter()
        .chain([installation.libraries()]);
    command.env("LD_LIBRARY_PATH", with_first(folders.collect(), "LD_LIBRARY_PATH")?);
    command.env("LIBRARY_PATH", with_first(vec![installation.stubs()], "LIBRARY_PATH")?);
    command.envs(find_hiprtc().map(|file| ("GPU_EMULATE_HIPRTC", file)));
    command.envs(nvrtc.map(|nvrtc| ("GPU_EMULATE_NVRTC", nvrtc.builtins)));
    command.envs(options.machine().map(|settings| ("GPU_EMULATE_MACHINE", settings)));
    command.envs(options.levels());
    command.envs(options.abort_on_misuse.then_some(("GPU_EMULATE_ABORT", "1")));
    // The usual cache of gpu-futures may hold real cubins, which cannot run here.
    if !env::var("GPU_FUTURES_CACHE").is_ok_and(|it| it.trim().eq_ignore_ascii_case("off")) {
        command.env("GPU_FUTURES_CACHE", installation.root().join("kernels"));
    }
    Ok(command)
}

/// Returns the search path in `variable`, with `folders` in front. There is at least one.
fn with_first(folders: Vec<PathBuf>, variable: &str) -> Result<OsString, Error> {
    let others = env::var_os(variable).filter(|others| !others.is_empty());
    let all = folders.iter().cloned().chain(others.iter().flat_map(env::split_paths));
    env::join_paths(all).map_err(|_| Error::Colon(folders[0].clone()))
}
