//! On a real GPU. Run these with `cargo test -p nccl-weft-collectives -- --ignored`.

use super::*;
use crate::cuda::Cuda;
use crate::device::{Device as _, Work};
use crate::schedule::Space;
use std::process::Command;
use std::ptr::null_mut;
use weft_core::ErrorKind;
use weft_cuda::cudarc::driver::sys;

#[test]
fn the_ptx_was_made_from_this_source_and_has_every_kernel() {
    let folder = weft_testing::root().join("collectives/kernels");
    let source = std::fs::File::open(folder.join("reduce.cu")).unwrap();
    let sum =
        String::from_utf8(Command::new("cksum").stdin(source).output().unwrap().stdout).unwrap();
    let ptx = std::fs::read_to_string(folder.join("reduce.ptx")).unwrap();
    assert!(ptx.contains(&format!("cksum is {}.", sum.trim())), "run make kernels");
    for (how, ..) in reference::awkward_reductions(&mut Rng(0), 0) {
        assert!(ptx.contains(&format!(".entry {}_{}(", how.operator.name(), how.datatype.name())));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_kernel_matches_the_host_at_every_alignment() {
    let gpu = Gpu::new(0).unwrap();
    let mut cuda = Cuda::new(&gpu, &TINY).unwrap();
    for (how, left, right) in reference::awkward_reductions(&mut Rng(9), 20_000) {
        let (size, room) = (how.datatype.size(), left.len().next_multiple_of(16) + 64);
        let mut memory = vec![0xa5; 3 * room];
        let mut buffer = GpuBuffer::from_slice(&gpu, &memory).unwrap();
        // Aligned, with a head, never aligned together, and in place on either side.
        let starts = [[0, 0, 0], [1, 1, 1], [3, 3, 3], [0, 1, 2], [1, 0, 0]]
            .map(|skews| [0, 1, 2].map(|index| index * room + skews[index] * size));
        let starts = starts.into_iter().chain([[0, 0, room], [room + size, size, room + size]]);
        let lens = [1, 2, 15, 17, 257].map(|count| count * size).into_iter().chain([left.len()]);
        for (at, len) in starts.flat_map(|at| lens.clone().map(move |len| (at, len))) {
            memory.fill(0xa5);
            memory[at[1]..][..len].copy_from_slice(&left[..len]);
            memory[at[2]..][..len].copy_from_slice(&right[..len]);
            buffer.copy_from(&memory).unwrap();
            let [to, left, right] = at.map(|at| Space::Output.at(buffer.as_ptr().addr() + at));
            // SAFETY: each operand lies within both the buffer and `memory`.
            unsafe {
                let mut session =
                    cuda.begin(&gpu, null_mut(), &[0..0, 0..0], how.datatype).unwrap();
                session.start(0, Work::Reduce { how, to, left, right, len }).unwrap();
                while !session.has_finished(0).unwrap() {}
                let start = memory.as_mut_ptr();
                reduce::reduce(how, start.add(at[0]), start.add(at[1]), start.add(at[2]), len);
            }
            let mut found = vec![0; memory.len()];
            buffer.copy_to(&mut found).unwrap();
            let first_wrong = found.iter().zip(&memory).position(|(a, b)| a != b);
            assert_eq!(first_wrong, None, "{how:?}, {len} bytes at {at:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_matches_the_reference_on_a_gpu() {
    let gpu = Gpu::new(0).unwrap();
    let mut rng = Rng(11);
    let mut cases = Vec::new();
    for (&datatype, &operator) in DataType::ALL.iter().zip(Operator::ALL.iter().cycle()) {
        for operation in collectives(operator, 1) {
            for count in [rng.below(4), 100 + rng.below(300)] {
                let call = Call { operation, datatype, count };
                cases.push(Case { call, in_place: rng.one_in(2), seed: 1 });
            }
        }
    }
    job((3, TINY, &nic(false, false)), |mut communicator| {
        for case in &cases {
            case.check(communicator.rank(), 3, |memory, input, output| {
                let buffer = GpuBuffer::from_slice(&gpu, memory).unwrap();
                let [input, output] = [input, output].map(|at| buffer.as_ptr().wrapping_add(at));
                let location = Location::Cuda(&gpu, null_mut());
                // SAFETY: `check` made room for both buffers.
                unsafe { communicator.run(case.call, input, output, location) }.unwrap();
                buffer.copy_to(memory).unwrap();
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_follows_the_work_on_its_stream_and_refuses_host_memory() {
    const COUNT: usize = 8 << 20;
    let gpu = Gpu::new(0).unwrap();
    job((2, Limits::DEFAULT, &nic(false, false)), |mut communicator| {
        let mut host = vec![0u32; COUNT];
        let mut buffer = GpuBuffer::from_slice(&gpu, &host).unwrap();
        let (mut context, mut stream, address) = (null_mut(), null_mut(), buffer.as_ptr());
        let operation = Operation::AllReduce(Operator::Sum);
        let call = Call { operation, datatype: DataType::U32, count: COUNT };
        // SAFETY: both buffers hold `COUNT` elements, and the stream is live until its end here.
        unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
            sys::cuCtxSynchronize().result().unwrap();
            sys::cuStreamCreate(&mut stream, 1).result().unwrap();
            let (location, wrong) = (Location::Cuda(&gpu, stream.cast()), host.as_mut_ptr().cast());
            let refusal = communicator.run(call, wrong, wrong, location).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Argument, "{refusal}");
            for value in 0..=500 {
                sys::cuMemsetD32Async(address as u64, value, COUNT, stream).result().unwrap();
            }
            communicator.run(call, address.cast(), address.cast(), location).unwrap();
            sys::cuStreamDestroy_v2(stream).result().unwrap();
        }
        communicator.all_reduce(&mut buffer, Operator::Sum).unwrap();
        buffer.copy_to(&mut host).unwrap();
        assert!(host.iter().all(|&sum| sum == 2000));
        assert_eq!(communicator.route(), Some(Route::Staged));
    });
}
