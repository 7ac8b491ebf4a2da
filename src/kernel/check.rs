//! Checks that reject a launch whose shape or arguments the kernel or the device does not support.

use super::Kernel;
use super::cpu_body::sealed::ArgumentType;
use crate::backend::{Arg, LaunchConfig};
use crate::error::{Error, Result};

impl Kernel {
    pub(crate) fn check(&self, config: LaunchConfig, args: &[Arg]) -> Result<()> {
        self.check_shape(config).map_err(|reason| self.bad_shape(reason))?;
        if config.has_attributes() | self.0.function.limits().needs_cluster {
            self.check_attributes(config)?;
        }
        let parameters = args.iter().filter(|arg| arg.is_parameter()).count();
        if parameters < args.len() && !self.0.function.limits().declared_memory {
            return Err(self.lacks("buffers' addresses, with `Reads` or `Writes`"));
        }
        self.check_args(args, parameters)
            .map_err(|reason| Error::Arguments { kernel: self.name().to_owned(), reason })
    }

    #[cold]
    pub(super) fn bad_shape(&self, reason: String) -> Error {
        Error::LaunchShape { kernel: self.name().to_owned(), reason }
    }

    #[cold]
    fn lacks(&self, what: &str) -> Error {
        Error::unsupported(format!("{what} (kernel {:?} on {})", self.name(), self.device()))
    }

    #[inline(always)]
    pub(super) fn check_shape(&self, config: LaunchConfig) -> Result<(), String> {
        let limits = self.0.function.limits();
        for (name, sizes, most) in
            [("grid", config.grid, limits.grid), ("block", config.block, limits.block)]
        {
            if sizes.iter().zip(most).any(|(size, most)| !(1..=most).contains(size)) {
                return Err(format!(
                    "the {name} is {sizes:?}, but must be from [1, 1, 1] to {most:?}"
                ));
            }
        }
        let threads = product(config.block);
        if threads > limits.threads.into() {
            return Err(format!(
                "a block has {threads} threads, and the limit is {}",
                limits.threads
            ));
        }
        if config.shared_bytes > limits.shared_bytes {
            let asked = config.shared_bytes;
            let most = limits.shared_bytes;
            return Err(format!(
                "a block has {asked} bytes of shared memory, and the limit is {most}"
            ));
        }
        Ok(())
    }

    /// Checks that the kernel supports a cooperative, programmatic or cluster launch, and that the
    /// blocks that must run at the same time fit on the device.
    #[inline(never)]
    fn check_attributes(&self, config: LaunchConfig) -> Result<()> {
        let limits = self.0.function.limits();
        if config.cooperative && !limits.cooperative {
            return Err(self.lacks("cooperative launches"));
        }
        if config.programmatic && !limits.programmatic {
            return Err(self.lacks(
                "programmatic dependent launch, which needs a local GPU and code for compute \
                 capability 9.0 or later, and a driver for CUDA 12.3 or later",
            ));
        }
        let cluster = self.check_cluster(config)?;
        match cluster {
            Some(size) if config.grid.iter().zip(size).any(|(grid, size)| grid % size != 0) => {
                let reason = format!("the cluster {size:?} must divide the grid {:?}", config.grid);
                return Err(self.bad_shape(reason));
            }
            None if limits.needs_cluster => {
                return Err(self.bad_shape("it runs only in clusters; give their size".to_owned()));
            }
            None if !config.cooperative => return Ok(()),
            _ => {}
        }
        let active = match self.query_occupancy(config, cluster) {
            Err(Error::Unsupported { .. }) => return Ok(()),
            answer => answer?,
        };
        let asked = product(config.grid);
        let most = active.blocks;
        let reason = match cluster {
            Some(size) if most == 0 => {
                format!("the device has no room for a cluster of {size:?} blocks of this size")
            }
            _ if config.cooperative && asked > most.into() => {
                format!("the cooperative grid has {asked} blocks, but only {most} can run at once")
            }
            _ => return Ok(()),
        };
        Err(self.bad_shape(reason))
    }

    /// Returns the size of the launch's clusters, which may be compiled into the kernel.
    pub(super) fn check_cluster(&self, config: LaunchConfig) -> Result<Option<[u32; 3]>> {
        let limits = self.0.function.limits();
        let Some(size) = config.cluster else { return Ok(limits.required_cluster) };
        let most = limits.cluster_blocks;
        if most == 0 {
            return Err(self.lacks("thread-block clusters, which need compute capability 9.0"));
        }
        let reason = match limits.required_cluster {
            Some(required) if required != size => {
                format!("the cluster is {size:?}, but the kernel is compiled for {required:?}")
            }
            _ if !(1..=most.into()).contains(&product(size)) => {
                format!("the cluster is {size:?}, but must have from 1 to {most} blocks")
            }
            _ => return Ok(Some(size)),
        };
        Err(self.bad_shape(reason))
    }

    #[inline]
    fn check_args(&self, args: &[Arg], parameters: usize) -> Result<(), String> {
        let check_count = |count: usize, given: usize| {
            if count == given {
                Ok(())
            } else {
                Err(format!("it takes {count} arguments, but was given {given}"))
            }
        };
        if let Some(signature) = &self.0.signature {
            check_count(signature.len(), args.len())?;
            for (number, (kind, arg)) in (1..).zip(signature.iter().zip(args)) {
                if !kind.accepts(arg) {
                    let given = ArgumentType::of(arg);
                    return Err(format!("argument {number} is {given}, but must be {kind}"));
                }
            }
        }
        if let Some(sizes) = self.0.function.parameter_sizes() {
            check_count(sizes.len(), parameters)?;
            let passed = (1..).zip(args).filter(|(_, arg)| arg.is_parameter());
            for ((number, arg), &size) in passed.zip(sizes) {
                if arg.bytes().len() != size {
                    let given = ArgumentType::of(arg);
                    let bytes = arg.bytes().len();
                    return Err(format!(
                        "argument {number} ({given}) takes {bytes} bytes, but must take {size}"
                    ));
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn product(sizes: [u32; 3]) -> u128 {
    sizes.into_iter().map(u128::from).product()
}
