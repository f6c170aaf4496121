//! The copier on a real GPU, beside a kernel that waits for it.

use std::ffi::{CString, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, ptr, slice, thread};
use weft_core::LINE;
use weft_cuda::cudarc::driver::sys::{self, CUdeviceptr, CUfunction, CUstream};
use weft_cuda::{Copier, Driver, Scratch, Transfer};
use weft_testing::hosts::{rerun, role};

const LEN: usize = 80 << 20;

macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass live handles, and pointers to values of the types that it expects.
        weft_cuda::check(stringify!($function), unsafe { sys::$function($($argument),*) }).unwrap()
    };
}

/// Runs the test in a process whose copier has not started.
fn in_new_process(test: impl FnOnce(&Application)) {
    match role() {
        Some(_) => test(&Application::new()),
        None => assert!(rerun(&[], "test").status().unwrap().success()),
    }
}

fn load_kernel() -> CUfunction {
    let source = CString::new(include_str!("kernels.ptx")).unwrap();
    let (mut module, mut kernel) = (ptr::null_mut(), ptr::null_mut());
    cuda!(cuModuleLoadData(&mut module, source.as_ptr().cast()));
    cuda!(cuModuleGetFunction(&mut kernel, module, c"watch".as_ptr()));
    kernel
}

/// The primary context, with zeroed memory from `cuMemCreate`, as NCCL has it.
struct Application {
    memory: CUdeviceptr,
    stream: CUstream,
    kernel: CUfunction,
}

impl Application {
    fn new() -> Self {
        Driver::probe_with_copies().unwrap();
        let (mut context, mut stream, mut handle, mut memory) =
            (ptr::null_mut(), ptr::null_mut(), 0, 0);
        cuda!(cuDevicePrimaryCtxRetain(&mut context, 0));
        cuda!(cuCtxSetCurrent(context));
        cuda!(cuStreamCreate(&mut stream, 1));
        let location = sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: 0,
        };
        let kind = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            // SAFETY: all zeroes ask for nothing more.
            ..unsafe { mem::zeroed() }
        };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        cuda!(cuMemCreate(&mut handle, LEN, &kind, 0));
        cuda!(cuMemAddressReserve(&mut memory, LEN, 0, 0, 0));
        cuda!(cuMemMap(memory, LEN, 0, handle, 0));
        cuda!(cuMemSetAccess(memory, LEN, &sys::CUmemAccessDesc { location, flags }, 1));
        let this = Self { memory, stream, kernel: load_kernel() };
        this.clear();
        this
    }

    fn clear(&self) {
        cuda!(cuMemsetD8_v2(self.memory, 0, LEN));
        cuda!(cuCtxSynchronize());
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0u8; len];
        cuda!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), self.memory + offset as u64, len));
        bytes
    }

    /// Starts the kernel on the first `lines`. See `kernels.ptx`.
    fn watch(&self, lines: usize, last: u64) {
        let mut values = [self.memory, last, self.memory + (LEN - 8) as u64];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (arguments, blocks) = (arguments.as_mut_ptr(), lines as u32);
        cuda!(cuLaunchKernel(
            self.kernel,
            blocks,
            1,
            1,
            8,
            1,
            1,
            0,
            self.stream,
            arguments,
            ptr::null_mut()
        ));
    }

    /// Fails if the kernel gave up, or saw a flag before its data.
    fn finish_watching(&self) {
        cuda!(cuCtxSynchronize());
        assert_eq!(self.read(LEN - 8, 8), [0; 8], "a flag showed before its data");
    }

    /// Has `block` wait in the driver for a kernel, which waits for the process's first copy.
    fn copy_while(&self, block: impl FnOnce()) {
        let (memory, has_returned) = (self.memory, AtomicBool::new(false));
        self.watch(1, 1);
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(500));
                assert!(!has_returned.load(SeqCst), "the call did not wait for the kernel");
                assert_eq!(copy_out(memory, 8), [0; 8]);
                for len in [3, 8, 1 << 20, 40 << 20] {
                    copy_in(memory + LINE as u64, &vec![7; len]);
                }
                copy_in(memory, &words(1, LINE));
            });
            block();
            has_returned.store(true, SeqCst);
        });
        self.finish_watching();
    }
}

fn words(value: u64, len: usize) -> Vec<u8> {
    value.to_ne_bytes().repeat(len / 8)
}

fn finish(transfer: Transfer) -> Transfer {
    while !transfer.is_complete().unwrap() {
        thread::yield_now();
    }
    transfer
}

fn copy_in(to: CUdeviceptr, bytes: &[u8]) {
    let to = ptr::without_provenance_mut(to as usize);
    let copier = Copier::for_memory(to).unwrap();
    let block = copier.block(bytes.len()).unwrap();
    // SAFETY: the block has this length, and the application's memory is never unmapped.
    finish(unsafe {
        block.address().copy_from(bytes.as_ptr(), bytes.len());
        copier.copy_in(block, to).unwrap()
    });
}

fn copy_out(from: CUdeviceptr, len: usize) -> Vec<u8> {
    let from = ptr::without_provenance(from as usize);
    let copier = Copier::for_memory(from).unwrap();
    // SAFETY: the application's memory is never unmapped, and a complete copy has filled the block.
    unsafe {
        let transfer = finish(copier.copy_out(from, copier.block(len).unwrap()).unwrap());
        slice::from_raw_parts(transfer.block().address(), len).to_vec()
    }
}

#[test]
#[ignore = "it needs a GPU"]
fn copies_are_exact_at_every_length_and_alignment() {
    in_new_process(|application| {
        for len in [1, 4, 8, 12, 128, 255, 256, 257, 1000, 65_536, (1 << 20) + 3, (64 << 20) + 5] {
            for skew in [0, 1, 4, 16] {
                let bytes: Vec<u8> = (1..=251).cycle().take(len).collect();
                let at = application.memory + (LINE + skew) as u64;
                application.clear();
                copy_in(at, &bytes);
                let expected = [&vec![0; LINE + skew], &bytes[..], &[0; LINE]].concat();
                assert!(application.read(0, expected.len()) == expected, "{len} at {skew}");
                assert!(copy_out(at, len) == bytes, "{len} at {skew}");
            }
        }
    });
}

#[test]
#[ignore = "it needs a GPU"]
fn a_kernel_never_sees_a_flag_before_its_line() {
    in_new_process(|application| {
        for lines in [1, 2, 15, 1024] {
            application.clear();
            application.watch(lines, 500);
            (1..=500).for_each(|round| copy_in(application.memory, &words(round, lines * LINE)));
            application.finish_watching();
        }
    });
}

#[test]
#[ignore = "it needs a GPU"]
fn the_first_copy_is_made_while_the_application_frees_memory() {
    in_new_process(|application| {
        let scratch = Scratch::new(Driver::probe().unwrap()).unwrap();
        application.copy_while(|| drop(scratch));
    });
}

#[test]
#[ignore = "it needs a GPU"]
fn the_first_copy_is_made_while_the_application_frees_pinned_memory() {
    in_new_process(|application| {
        let mut pinned = ptr::null_mut();
        cuda!(cuMemAllocHost_v2(&mut pinned, 64 << 20));
        application.copy_while(|| cuda!(cuMemFreeHost(pinned)));
    });
}

#[test]
#[ignore = "it needs a GPU"]
fn the_first_copy_is_made_while_the_application_loads_a_module() {
    in_new_process(|application| application.copy_while(|| _ = load_kernel()));
}

#[test]
#[ignore = "it needs a GPU"]
fn the_first_copy_spoils_no_graph_capture() {
    in_new_process(|application| {
        let (stream, mut graph) = (application.stream, ptr::null_mut());
        let global = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        cuda!(cuStreamBeginCapture_v2(stream, global));
        application.watch(1, 1);
        copy_in(application.memory, &words(1, 4096));
        cuda!(cuStreamEndCapture(stream, &mut graph));
        assert_eq!(application.read(0, 4096), words(1, 4096));
    });
}

#[test]
#[ignore = "it needs a GPU"]
fn gpu_memory_is_taken_only_by_the_first_copy() {
    in_new_process(|application| {
        let free = || {
            let (mut free, mut total) = (0, 0);
            cuda!(cuMemGetInfo_v2(&mut free, &mut total));
            free >> 20
        };
        let before = free();
        let copier = Copier::for_memory(ptr::without_provenance(application.memory as usize));
        let _block = copier.unwrap().block(1 << 20).unwrap();
        assert_eq!(free(), before, "no other test may run beside this one");
        copy_in(application.memory, &[1; 8]);
        assert!((1..350).contains(&(before - free())), "it took {} MiB", before - free());
    });
}

#[test]
#[ignore = "it needs a GPU"]
fn memory_from_cu_mem_alloc_is_refused() {
    in_new_process(|_| {
        let scratch = Scratch::new(Driver::probe().unwrap()).unwrap();
        let error = Copier::for_memory(scratch.address()).err().unwrap();
        weft_testing::assert_says(&error.to_string(), &["NCCL_CUMEM_ENABLE=1"]);
    });
}
