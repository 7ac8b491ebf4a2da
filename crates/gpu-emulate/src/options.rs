//! The command line.

use std::ffi::OsString;

use gpu_futures_ptx::Check;

/// Runs a program that uses CUDA's driver API on a machine with no GPU.
///
/// The program, and every process that it starts, finds two emulated devices. Their kernels run on an
/// interpreter that checks every access, and mistakes are reported on standard error.
#[derive(clap::Parser)]
#[command(version)]
pub struct Options {
    /// Exit with this status if anything was reported, even if the program succeeds
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(u8).range(1..))]
    pub error_exitcode: Option<u8>,

    /// Abort at a misuse of the API, such as a missing wait or a double free
    #[arg(long)]
    pub abort_on_misuse: bool,

    /// Turn off these checks of kernels, such as races or unwritten
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    pub allow: Vec<Check>,

    /// Warn of what these checks find, and let the kernel go on
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    pub warn: Vec<Check>,

    /// Fail a kernel at what these checks find
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    pub deny: Vec<Check>,

    /// Also offer the devices through the part of HIP that gpu-futures uses
    #[arg(long)]
    pub hip: bool,

    /// The devices' compute capability, such as sm_80 or 8.0 [default: sm_90]
    #[arg(long, value_parser = architecture)]
    pub arch: Option<u64>,

    /// The memory of each device [default: 4]
    #[arg(long, value_name = "GIB", value_parser = clap::value_parser!(u64).range(1..=1024))]
    pub memory: Option<u64>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Options {
    /// Returns the settings of the emulated machine, in the form that the driver reads.
    pub fn machine(&self) -> Option<String> {
        let settings = [
            ("architecture", self.arch),
            ("memory", self.memory.map(|gib| gib << 30)),
            ("amd", self.hip.then_some(1)),
        ];
        let given =
            settings.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
        Some(Vec::from_iter(given).join(",")).filter(|settings| !settings.is_empty())
    }

    /// Returns the variables of the environment from which the driver reads the levels of the checks.
    pub fn levels(&self) -> impl Iterator<Item = (&str, String)> {
        let lists = [
            ("GPU_EMULATE_ALLOW", &self.allow),
            ("GPU_EMULATE_WARN", &self.warn),
            ("GPU_EMULATE_DENY", &self.deny),
        ];
        let given = lists.into_iter().filter(|(_, checks)| !checks.is_empty());
        given.map(|(name, checks)| {
            (name, Vec::from_iter(checks.iter().map(Check::to_string)).join(","))
        })
    }
}

/// Returns 80 for `sm_80`, `compute_80`, `sm_80a`, `80` and `8.0`.
fn architecture(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let number =
        text.trim_start_matches("sm").trim_start_matches("compute").trim_start_matches('_');
    let number = number.trim_end_matches(['a', 'f']).replacen('.', "", 1).parse().ok();
    number
        .filter(|it| (50..200).contains(it))
        .ok_or("expected a compute capability, such as sm_80 or 8.0")
}
