//! The device code of a kernel or a module, and the builder methods that give it.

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
    /// By language, in lower case.
    forms: BTreeMap<String, Form>,
    /// All but the text and the instances.
    pub(super) settings: Source,
    /// By their normal forms, the template instances as they were given.
    instances: BTreeMap<String, String>,
}

fn canonical(language: &str) -> String {
    language.trim().to_lowercase()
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
        // The parent of a bare file name is empty, which `absolute` refuses.
        self.settings.include_dirs.push(kernel_cache::absolute(Path::new(".").join(folder)));
    }

    pub(super) fn add_instance(&mut self, name: &str) {
        // The parameters only choose among overloads, after the compile.
        let mut normal = normal_name(name);
        if let Some(at) = normal.rfind(">(").filter(|_| normal.ends_with(')')) {
            normal.truncate(at + 1);
        }
        self.instances.insert(normal, name.trim().to_owned());
    }

    /// `kernel` is for messages.
    pub(super) async fn image(
        &self,
        toolchain: &Arc<dyn Toolchain>,
        kernel: &str,
    ) -> Result<Arc<[u8]>> {
        match self.forms.get(&canonical(toolchain.language())) {
            None => Err(Error::NoBody { kernel: kernel.to_owned(), needs: toolchain.needs() }),
            Some(Form::Image(image)) => Ok(Arc::clone(image)),
            #[cfg(feature = "compile")]
            Some(Form::Source(text)) => {
                let instances = self.instances.keys().cloned().collect();
                let source = Source { text: text.clone(), instances, ..self.settings.clone() };
                kernel_cache::image(toolchain, kernel, source)
                    .await
                    .map_err(|error| self.as_given(error))
            }
        }
    }

    /// Has the error of an instance that does not exist spell it as the user did.
    fn as_given(&self, mut error: Error) -> Error {
        if let Error::EntryNotFound { kernel, .. } = &mut error
            && let Some(given) = self.instances.get(kernel)
        {
            given.clone_into(kernel);
        }
        error
    }

    #[cfg(feature = "compile")]
    pub(super) async fn compile(&self, target: Target, kernel: &str) -> Result<Arc<[u8]>> {
        let toolchain = crate::cuda::toolchain(target)?;
        let this = self.clone();
        let kernel = kernel.to_owned();
        offload::run_task(async move { this.image(&toolchain, &kernel).await }).await
    }
}

/// The methods of a builder that has the methods `code`, `code_mut` and `name`.
macro_rules! code_methods {
    () => {
        /// Source for the devices whose [toolchain](crate::backend::Toolchain) has this language,
        /// in any letter case. There can be source in several languages.
        #[cfg(feature = "compile")]
        pub fn source(mut self, language: &str, source: impl AsRef<str>) -> Self {
            self.code_mut().set_source(language, source.as_ref());
            self
        }

        /// A file that the source can `#include` by `name`.
        #[cfg(feature = "compile")]
        pub fn header(mut self, name: impl Into<String>, source: impl AsRef<str>) -> Self {
            let text = $crate::util::text::clean(source.as_ref());
            self.code_mut().settings.headers.push((name.into(), text));
            self
        }

        /// A folder in which `#include` finds files. Folders are searched in the order given,
        /// before the toolkit's. A relative path starts from the working directory at this call.
        #[cfg(feature = "compile")]
        pub fn include_dir(mut self, path: impl AsRef<std::path::Path>) -> Self {
            self.code_mut().add_folder(path.as_ref());
            self
        }

        /// One option for the compiler, such as NVRTC's `--use_fast_math` or `-DWIDTH=4`.
        #[cfg(feature = "compile")]
        pub fn option(mut self, option: impl AsRef<str>) -> Self {
            self.code_mut().settings.options.push(option.as_ref().trim().to_owned());
            self
        }

        /// The GPU code for `target`, by way of the [kernel cache](crate::kernel_cache). This needs
        /// no device, and the result can be given to [`cubin`](Self::cubin). It is PTX if `target`
        /// is newer than NVRTC.
        ///
        /// # Errors
        ///
        /// [`Error::Unsupported`] for [`Target::Host`], [`Error::NoBody`], [`Error::Compile`],
        /// [`Error::EntryNotFound`] for a template instance that does not exist,
        /// [`Error::Invalid`] for source that nests too deeply, or [`Error::LibraryMissing`]
        /// without an NVRTC that fits.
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
