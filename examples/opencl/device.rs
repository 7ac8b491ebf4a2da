//! The device, and its memory.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use gpu_futures::backend::{Backend, Loader, Memory, PinnedMemory, Progress, Queue, QueueOptions};
use gpu_futures::{Error, Result};

use crate::api::*;
use crate::queue::ClQueue;

/// A device, and a context for it that is never released.
#[derive(Clone, Copy)]
pub struct OpenCl {
    pub device: Handle,
    pub context: Handle,
    capacity: usize,
}

impl OpenCl {
    /// Opens a device of the first platform.
    pub fn open(index: usize) -> Result<Self> {
        let api = api()?;
        let unavailable =
            |reason: String| Error::DeviceUnavailable { device: format!("opencl:{index}"), reason };
        let (mut platform, mut devices, mut count) = (0, [0; 16], 0);
        // SAFETY: there is room for one platform.
        unsafe { cl!(clGetPlatformIDs(1, &mut platform, null_mut())) }
            .map_err(|it| unavailable(it.to_string()))?;
        // SAFETY: there is room for 16 devices.
        unsafe {
            cl!(clGetDeviceIDs(platform, DEVICE_TYPE_ALL, 16, devices.as_mut_ptr(), &mut count))
        }?;
        let device = devices.into_iter().take(count as usize).nth(index);
        let device =
            device.ok_or_else(|| unavailable(format!("the platform has {count} device(s)")))?;

        // SAFETY: the device is live, and this property has 64 bits.
        if unsafe { info!(clGetDeviceInfo(device, DEVICE_SVM_CAPABILITIES) as u64) }?
            & DEVICE_SVM_FINE_GRAIN_BUFFER
            == 0
        {
            return Err(unavailable("it cannot share buffers with the host".to_owned()));
        }
        // SAFETY: as above.
        let capacity =
            unsafe { info!(clGetDeviceInfo(device, DEVICE_GLOBAL_MEM_SIZE) as u64) }? as usize;
        let mut status = 0;
        // SAFETY: the list has one device, and there are no properties and no callback.
        let context = unsafe { (api.clCreateContext)(0, 1, &device, 0, 0, &mut status) };
        check("clCreateContext", status).map(|()| Self { device, context, capacity })
    }

    /// Allocates memory that has the same address on the host and on the device.
    pub fn alloc_shared(&self, bytes: usize) -> Result<Memory> {
        struct Shared(Handle, usize);

        impl Drop for Shared {
            fn drop(&mut self) {
                // SAFETY: the crate drops memory only once no work uses it.
                let _ = api().map(|api| unsafe {
                    (api.clSVMFree)(self.0, with_exposed_provenance_mut(self.1))
                });
            }
        }

        let flags = MEM_READ_WRITE | MEM_SVM_FINE_GRAIN_BUFFER;
        // SAFETY: the context is live. OpenCL refuses a size of 0.
        match unsafe { (api()?.clSVMAlloc)(self.context, flags, bytes.max(1), 0) }
            .expose_provenance()
        {
            0 => Err(Error::OutOfMemory { requested: bytes, reason: "OpenCL refused".to_owned() }),
            address => Ok(Memory::new(address as u64, Shared(self.context, address))),
        }
    }
}

// SAFETY: pinned memory is zeroed and aligned to 128 bytes, and the device is never reported as lost.
unsafe impl Backend for OpenCl {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(ClQueue::new(*self, progress)?))
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Images(self))
    }

    /// OpenCL can fill only its own memory, and the crate fills pinned memory too.
    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        Some(self)
    }
}

impl PinnedMemory for OpenCl {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let memory = self.alloc_shared(bytes)?;
        // SAFETY: the memory is that large, and nothing else has its address yet.
        unsafe {
            with_exposed_provenance_mut::<u8>(memory.address() as usize).write_bytes(0, bytes)
        };
        Ok(memory)
    }
}
