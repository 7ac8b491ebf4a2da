//! The device code of a kernel or a module, and the builder methods that set that code.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::backend::{Source, Target, Toolchain};
use crate::error::{Error, Result};
#[cfg(feature = "compile")]
use crate::kernel_cache;
use crate::util::offload;
use crate::util::text::{clean, normal_name};

#[derive(Clone, Debug, Hash)]
enum Form {
    #[cfg(feature = "compile")]
    Source(String),
    Image(Arc<[u8]>),
}

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct DeviceCode {
    /// The code for each language, keyed by the language's name in lower case.
    forms: BTreeMap<String, Form>,
    /// The compiler settings. The `text` and `instances` fields of this `Source` are unused.
    pub(super) settings: Source,
    /// Maps the normalized name of each template instance to the name as the user wrote it.
    instances: BTreeMap<String, String>,
}

fn canonical(language: &str) -> String {
    language.trim().to_lowercase()
}

/// Returns the toolchain that compiles for `target` without a device.
#[cfg(feature = "compile")]
pub(crate) fn toolchain_for(target: Target) -> Result<Arc<dyn Toolchain>> {
    match target {
        #[cfg(feature = "hip")]
        Target::Hip { .. } => crate::hip::toolchain(target),
        #[cfg(not(feature = "hip"))]
        Target::Hip { .. } => Err(Error::unsupported(format!(
            "{target}: gpu-futures was built without its feature `hip`"
        ))),
        _ => crate::cuda::toolchain(target),
    }
}

impl DeviceCode {
    #[cfg(feature = "compile")]
    pub(super) fn set_source(&mut self, language: &str, source: &str) {
        self.forms.insert(canonical(language), Form::Source(clean(source)));
    }

    pub(crate) fn set_image(&mut self, language: &str, image: Arc<[u8]>) {
        self.forms.insert(canonical(language), Form::Image(image));
    }

    #[cfg(feature = "compile")]
    pub(super) fn add_folder(&mut self, folder: &Path) {
        // Joining to `.` handles an empty path, such as the parent of a bare file name, which
        // `std::path::absolute` rejects.
        self.settings.include_dirs.push(kernel_cache::absolute(Path::new(".").join(folder)));
    }

    pub(super) fn add_instance(&mut self, name: &str) {
        // Strip the parameter list, which is used only after compiling, to choose among overloads.
        let mut normal = normal_name(name);
        if let Some(at) = normal.rfind(">(").filter(|_| normal.ends_with(')')) {
            normal.truncate(at + 1);
        }
        self.instances.insert(normal, name.trim().to_owned());
    }

    /// Returns the image for `toolchain`, and compiles the source if necessary. `kernel` is used
    /// only in error and log messages.
    pub(super) async fn image(
        &self,
        toolchain: &Arc<dyn Toolchain>,
        kernel: &str,
    ) -> Result<Arc<[u8]>> {
        let form = |language: &str| self.forms.get(&canonical(language));
        let fallback =
            || form(toolchain.fallback_language()?).filter(|it| !matches!(it, Form::Image(_)));
        match form(toolchain.language()).or_else(fallback) {
            None => Err(Error::NoBody { kernel: kernel.to_owned(), needs: toolchain.needs() }),
            Some(Form::Image(image)) => Ok(Arc::clone(image)),
            #[cfg(feature = "compile")]
            Some(Form::Source(text)) => {
                let instances = self.instances.keys().cloned().collect();
                let source = Source { text: text.clone(), instances, ..self.settings.clone() };
                kernel_cache::image(toolchain, kernel, source)
                    .await
                    .map_err(|error| self.restore_instance_name(error))
            }
        }
    }

    /// If `error` is about a template instance that does not exist, restores the user's spelling of
    /// the instance's name.
    fn restore_instance_name(&self, mut error: Error) -> Error {
        if let Error::EntryNotFound { kernel, .. } = &mut error
            && let Some(given) = self.instances.get(kernel)
        {
            given.clone_into(kernel);
        }
        error
    }

    #[cfg(feature = "compile")]
    pub(super) async fn compile(&self, target: Target, kernel: &str) -> Result<Arc<[u8]>> {
        let toolchain = toolchain_for(target)?;
        let this = self.clone();
        let kernel = kernel.to_owned();
        offload::run_task(async move { this.image(&toolchain, &kernel).await }).await
    }
}

/// Defines the methods that `KernelBuilder` and `ModuleBuilder` share. The builder must have the
/// methods `code`, `code_mut` and `name`.
macro_rules! code_methods {
    () => {
        /// Sets the source for the devices whose [toolchain](crate::backend::Toolchain) compiles
        /// `language`, which is case-insensitive. A builder can have source in several languages.
        #[cfg(feature = "compile")]
        pub fn source(mut self, language: &str, source: impl AsRef<str>) -> Self {
            self.code_mut().set_source(language, source.as_ref());
            self
        }

        /// Adds a file that the source can `#include` by `name`.
        #[cfg(feature = "compile")]
        pub fn header(mut self, name: impl Into<String>, source: impl AsRef<str>) -> Self {
            let text = $crate::util::text::clean(source.as_ref());
            self.code_mut().settings.headers.push((name.into(), text));
            self
        }

        /// Adds a folder in which `#include` finds files. Folders are searched in the order given,
        /// before the toolkit's. A relative path is resolved against the working directory at the
        /// time of this call.
        #[cfg(feature = "compile")]
        pub fn include_dir(mut self, path: impl AsRef<std::path::Path>) -> Self {
            self.code_mut().add_folder(path.as_ref());
            self
        }

        /// Adds one option for the compiler, such as NVRTC's `--use_fast_math` or `-DWIDTH=4`.
        #[cfg(feature = "compile")]
        pub fn option(mut self, option: impl AsRef<str>) -> Self {
            self.code_mut().settings.options.push(option.as_ref().trim().to_owned());
            self
        }

        /// Compiles the GPU code for `target`, using the [kernel cache](crate::kernel_cache). This
        /// needs no device, and the result can be given to [`cubin`](Self::cubin). The result is
        /// PTX if `target` is newer than NVRTC. For an AMD target it is a code object.
        ///
        /// # Errors
        ///
        /// [`Error::Unsupported`] for [`Target::Host`], [`Error::NoBody`], [`Error::Compile`],
        /// [`Error::EntryNotFound`] for a template instance that does not exist, [`Error::Invalid`]
        /// for source that nests too deeply, or [`Error::LibraryMissing`] if no NVRTC or hipRTC is found
        /// that knows the target.
        ///
        /// # Cancel safety
        ///
        /// Starts at the first poll. Once started, it finishes even if the future is dropped.
        #[cfg(feature = "compile")]
        pub async fn compile(&self, target: Target) -> Result<Arc<[u8]>> {
            self.code().compile(target, self.name()).await
        }
    };
}
pub(super) use code_methods;
