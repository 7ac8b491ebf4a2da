//! A module's bodies and variables for the CPU device.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cpu_body::sealed::ArgumentType;
use crate::backend::{Arg, ElementType, HostBody, Memory};
use crate::device::Device;
use crate::device::allocation::Allocation;
use crate::device::uses::Access;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::util::text::normal_name;

/// The definitions of a module's CPU bodies and variables. All names are in the form that
/// `normal_name` returns.
#[derive(Clone, Debug, Default)]
pub(super) struct HostCode {
    bodies: BTreeMap<String, Body>,
    /// Each variable's element type, and its initial contents as bytes.
    variables: BTreeMap<String, (ElementType, Arc<[u8]>)>,
}

#[derive(Clone, Debug)]
struct Body {
    body: HostBody,
    /// The kernel's own parameters, and then one for each of `variables`.
    signature: Vec<ArgumentType>,
    variables: Vec<String>,
}

/// One load of a [`HostCode`]. It has variables and bodies only on a device that runs on the host.
#[derive(Default)]
pub(super) struct HostModule {
    signature: BTreeMap<String, Vec<ArgumentType>>,
    bodies: BTreeMap<String, BoundBody>,
    variables: BTreeMap<String, Arc<Allocation>>,
}

/// A body whose variables are already bound, so that it takes only the kernel's own arguments.
pub(super) struct BoundBody {
    pub(super) body: HostBody,
    /// The variables that the body accesses. Calling the body is sound only in a launch that
    /// declares these uses.
    pub(super) variables: Vec<(Arc<Allocation>, Access)>,
}

fn not_found<T>(name: &str, variables: &BTreeMap<String, T>) -> Error {
    Error::VariableNotFound { name: name.to_owned(), known: variables.keys().cloned().collect() }
}

impl HostCode {
    pub(super) fn add_body(
        &mut self,
        name: &str,
        variables: &[&str],
        body: (HostBody, Vec<ArgumentType>),
    ) {
        let (body, signature) = body;
        let variables = variables.iter().map(|it| normal_name(it)).collect();
        self.bodies.insert(normal_name(name), Body { body, signature, variables });
    }

    pub(super) fn add_variable<T: Element>(&mut self, name: &str, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.variables.insert(normal_name(name), (T::TYPE, bytes.into()));
    }

    pub(super) fn has_bodies(&self) -> bool {
        !self.bodies.is_empty()
    }

    /// Checks each body's parameters against its variables. If `host` is given, this also allocates
    /// the variables on that device.
    pub(super) fn load(&self, host: Option<&Device>) -> Result<HostModule> {
        let mut module = HostModule::default();
        for (name, body) in &self.bodies {
            module.signature.insert(name.clone(), self.own_signature(name, body)?.to_vec());
        }
        let Some(device) = host else { return Ok(module) };
        for (name, (_, bytes)) in &self.variables {
            let allocation = Allocation::of_module(device, Memory::host(bytes.len())?, bytes.len());
            let region = allocation.region(ElementType::U8, 0, bytes.len());
            // SAFETY: the region is host memory that has just been allocated.
            unsafe { region.slice_mut::<u8>() }.copy_from_slice(bytes);
            module.variables.insert(name.clone(), allocation);
        }
        for (name, body) in &self.bodies {
            module.bodies.insert(name.clone(), self.bind(body, &module.variables));
        }
        Ok(module)
    }

    /// Checks that the body's last parameters match its variables, and returns the parameters
    /// before them.
    fn own_signature<'a>(&self, kernel: &str, body: &'a Body) -> Result<&'a [ArgumentType]> {
        let refusal = |reason| Error::Arguments { kernel: kernel.to_owned(), reason };
        let too_few = || refusal("its CPU body needs a parameter for each variable".to_owned());
        let own = body.signature.len().checked_sub(body.variables.len()).ok_or_else(too_few)?;
        for (index, (name, kind)) in body.variables.iter().zip(&body.signature[own..]).enumerate() {
            let (element, _) =
                self.variables.get(name).ok_or_else(|| not_found(name, &self.variables))?;
            if body.variables[..index].contains(name) {
                return Err(refusal(format!("its CPU body names variable {name:?} twice")));
            }
            if ![ArgumentType::Read(*element), ArgumentType::Write(*element)].contains(kind) {
                let slices = format!("&[{element}] or &mut [{element}]");
                return Err(refusal(format!(
                    "its CPU body takes {name:?} as {kind}, not {slices}"
                )));
            }
        }
        Ok(&body.signature[..own])
    }

    /// Wraps `body` so that each call gets the body's variables as its last arguments.
    /// [`own_signature`](Self::own_signature) must have accepted `body`.
    fn bind(&self, body: &Body, allocations: &BTreeMap<String, Arc<Allocation>>) -> BoundBody {
        let signature = &body.signature[body.signature.len() - body.variables.len()..];
        let bind = |(name, kind): (&String, &ArgumentType)| {
            let element = self.variables[name].0;
            let allocation = Arc::clone(&allocations[name]);
            let region = allocation.region(element, 0, allocation.bytes / element.size());
            if *kind == ArgumentType::Read(element) {
                (Arg::Read(region), (allocation, Access::Read))
            } else {
                (Arg::Write(region), (allocation, Access::Update))
            }
        };
        let (last, variables): (Vec<_>, _) = body.variables.iter().zip(signature).map(bind).unzip();
        let body = body.body.clone();
        if last.is_empty() {
            return BoundBody { body, variables };
        }
        // SAFETY: the contract of `call` covers the launch's own arguments. The launch also
        // declares a use of each variable, with the access that the variable's argument has, and no
        // variable is passed twice.
        let body = HostBody::new(move |args| unsafe { body.call(&[args, &last].concat()) });
        BoundBody { body, variables }
    }
}

impl HostModule {
    pub(super) fn signature(&self, kernel: &str) -> Option<Vec<ArgumentType>> {
        self.signature.get(&normal_name(kernel)).cloned()
    }

    pub(super) fn body(&self, kernel: &str) -> Result<&BoundBody> {
        self.bodies.get(&normal_name(kernel)).ok_or_else(|| {
            if self.bodies.is_empty() {
                return Error::NoBody { kernel: kernel.to_owned(), needs: "a `cpu` body" };
            }
            let known = self.bodies.keys().cloned().collect();
            let advice = "On this device a kernel needs a `cpu` body.".to_owned();
            Error::EntryNotFound { kernel: kernel.to_owned(), known, advice }
        })
    }

    pub(super) fn variable(&self, name: &str) -> Result<&Arc<Allocation>> {
        self.variables.get(&normal_name(name)).ok_or_else(|| not_found(name, &self.variables))
    }
}
