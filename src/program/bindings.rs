//! The buffers and values that a run binds to a program's names.

use std::fmt;

use super::ir::{Ir, Port, Role};
use crate::backend::{Arg, Region, Scalar};
use crate::device::Device;
use crate::device::allocation::Use;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::graph::Parameter;
use crate::memory::{Readable, Writable};

/// The buffers and parameters of a run, by name and in any order. The same bindings can be used for
/// several runs.
///
/// An output cannot be an input too:
///
/// ```compile_fail,E0502
/// # fn f(mut x: gpu_futures::Buffer<f32>) {
/// gpu_futures::program::Bindings::new().input("x", &x).output("y", &mut x);
/// # }
/// ```
#[derive(Default)]
pub struct Bindings<'a>(Vec<Binding<'a>>);

#[derive(Clone, Copy)]
pub(super) enum Bound<'a> {
    Memory(Region, Use<'a>),
    /// A value, and the id of the [`Parameter`] that it comes from.
    Scalar(Scalar, Option<u64>),
}

impl Bound<'_> {
    pub(super) fn to_arg(self) -> Arg {
        match self {
            Self::Memory(region, used) if used.writes() => Arg::Write(region),
            Self::Memory(region, _) => Arg::Read(region),
            Self::Scalar(value, _) => Arg::Scalar(value),
        }
    }
}

/// A port's name, and what is bound to it.
pub(super) type Binding<'a> = (&'a str, Bound<'a>);

mod sealed {
    pub trait Sealed {
        /// The value, and the id of the `Parameter` that it comes from.
        fn into_parts(self) -> (super::Scalar, Option<u64>);
    }
}

/// What [`Bindings::parameter`] takes: a number, a `bool`, or a reference to a [`Parameter`].
pub trait ParameterValue: sealed::Sealed {}

impl<T: Element> ParameterValue for T {}

impl<T: Element> sealed::Sealed for T {
    fn into_parts(self) -> (Scalar, Option<u64>) {
        (Scalar::new(self), None)
    }
}

impl<T: Element> ParameterValue for &Parameter<T> {}

impl<T: Element> sealed::Sealed for &Parameter<T> {
    fn into_parts(self) -> (Scalar, Option<u64>) {
        (Scalar::new(self.value), Some(self.id))
    }
}

impl<'a> Bindings<'a> {
    /// Returns an empty set of bindings.
    #[inline]
    pub fn new() -> Self {
        Self(Vec::with_capacity(8))
    }

    /// Binds an input to a buffer, a pinned buffer or a view.
    #[inline]
    pub fn input(&mut self, name: &'a str, memory: &'a impl Readable) -> &mut Self {
        let view = memory.as_view();
        self.0.push((name, Bound::Memory(view.region(), view.read())));
        self
    }

    /// Binds an output to a buffer, a pinned buffer or a mutable view.
    #[inline]
    pub fn output(&mut self, name: &'a str, memory: &'a mut impl Writable) -> &mut Self {
        let view = memory.as_view_mut();
        self.0.push((name, Bound::Memory(view.region(), view.write())));
        self
    }

    /// Binds a parameter. The value must have the declared type: for an `f32` write `2.0f32`, since
    /// `2.0` is an `f64`.
    ///
    /// If `value` is a reference to a [`Parameter`] and the run is
    /// [captured](crate::Stream::capture), then [`Graph::set`](crate::Graph::set) changes the value
    /// in that graph.
    #[inline]
    pub fn parameter(&mut self, name: &'a str, value: impl ParameterValue) -> &mut Self {
        let (value, id) = value.into_parts();
        self.0.push((name, Bound::Scalar(value, id)));
        self
    }

    /// The device of the first output.
    pub(super) fn device(&self) -> Option<&'a Device> {
        self.0.iter().find_map(|(_, bound)| match bound {
            Bound::Memory(_, used) if used.writes() => Some(&used.allocation.device),
            _ => None,
        })
    }

    /// Puts the bindings in the order of the ports, and checks them.
    #[inline]
    pub(super) fn resolve(&mut self, ir: &Ir, device: &Device) -> Result<&[Binding<'a>]> {
        let names = self.0.iter().map(|(name, _)| *name);
        if !names.eq(ir.ports.iter().map(|port| &*port.name)) {
            self.sort(ir)?;
        }
        for (port, (_, bound)) in ir.ports.iter().zip(&self.0) {
            check(port, bound, device)?;
        }
        Ok(&self.0)
    }

    fn sort(&mut self, ir: &Ir) -> Result<()> {
        // Each swap moves one binding to its final position.
        for index in 0..self.0.len() {
            loop {
                let name = self.0[index].0;
                let port = *ir.port_named.get(name).ok_or_else(|| unknown(ir, name))?;
                match self.0.get(port) {
                    Some(_) if port == index => break,
                    Some((other, _)) if *other == name => {
                        return Err(wrong(name, "it is bound twice"));
                    }
                    Some(_) => self.0.swap(index, port),
                    None => return Err(self.missing(ir)),
                }
            }
        }
        if self.0.len() < ir.ports.len() { Err(self.missing(ir)) } else { Ok(()) }
    }

    /// The error for an unbound port. There must be fewer bindings than ports.
    fn missing(&self, ir: &Ir) -> Error {
        let bound: std::collections::HashSet<_> = self.0.iter().map(|(name, _)| *name).collect();
        let port = ir.ports.iter().find(|port| !bound.contains(&*port.name));
        let port = port.expect("there are fewer names than ports");
        wrong(&port.name, format!("this {} is not bound", port.role.noun()))
    }
}

#[inline]
fn check(port: &Port, bound: &Bound<'_>, device: &Device) -> Result<()> {
    let (role, element, len, found) = match bound {
        Bound::Scalar(value, _) => (Role::Parameter, value.element(), 1, device),
        Bound::Memory(region, used) => {
            let role = if used.writes() { Role::Output } else { Role::Input };
            (role, region.element, region.len, &used.allocation.device)
        }
    };
    if (role, element, len, found) == (port.role, port.element, port.len, device) {
        return Ok(());
    }
    let Port { name, .. } = port;
    if role != port.role {
        let is = role.noun();
        let must = port.role.noun();
        return Err(wrong(name, format!("it is bound with `{is}`, but must be with `{must}`")));
    }
    if element != port.element {
        return Err(wrong(name, format!("it is {element}, but must be {}", port.element)));
    }
    let what = format!("the {} {name:?}", role.noun());
    Error::check_len(&what, port.len, len).and(device.check_same(found, what))
}

fn wrong(name: &str, reason: impl Into<String>) -> Error {
    Error::Binding { name: name.to_owned(), reason: reason.into() }
}

fn unknown(ir: &Ir, name: &str) -> Error {
    const SHOWN: usize = 8;
    let known: Vec<_> = ir.ports.iter().take(SHOWN).map(|p| format!("{:?}", p.name)).collect();
    let more = if ir.ports.len() > SHOWN { " and more" } else { "" };
    wrong(name, format!("the program has no such name, but has {}{more}", known.join(", ")))
}

impl fmt::Debug for Bindings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(|(name, _)| name).collect();
        f.debug_tuple("Bindings").field(&names).finish()
    }
}
