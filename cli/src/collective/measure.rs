//! Checks and times one size.

use super::Args;
use super::pattern::{POISON, Pattern};
use super::report::{Row, Timing};
use super::values::Values;
use crate::exit::{Failure, Result};
use crate::sweep::Data;
use std::ptr::null_mut;
use std::time::Instant;
use weft_collectives::{
    Call, Communicator, DataType, Gpu, GpuBuffer, Location, Operation, Operator, Route,
};

/// From this size, ranks meet after refilling a buffer, so that none times another's refill. Below
/// it, the meeting would put them further out of step than the refill does.
const SLOW_REFILL_BYTES: usize = 256 << 10;

pub struct Bench {
    job: Communicator,
    gpu: Option<Gpu>,
    operation: Operation,
    datatype: DataType,
    data: Data,
    warmup: usize,
    iterations: usize,
}

/// Bytes on the host, and with a GPU, the copy of them that calls use.
struct Buffer {
    host: Vec<u8>,
    gpu: Option<GpuBuffer<u8>>,
}

impl Buffer {
    fn new(len: usize, gpu: Option<&Gpu>, fill: impl FnOnce(&mut [u8])) -> Result<Self> {
        let mut host = Vec::new();
        let no_room = |_| Failure::usage(format!("cannot allocate {len} bytes; lower -e"));
        host.try_reserve_exact(len).map_err(no_room)?;
        host.resize(len, POISON);
        fill(&mut host);
        let gpu = gpu.map(|gpu| GpuBuffer::from_slice(gpu, &host)).transpose();
        Ok(Self { gpu: gpu.map_err(Failure::usage)?, host })
    }

    fn rewrite(&mut self, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(&mut self.host);
        Ok(self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.copy_from(&self.host))?)
    }

    fn start(&mut self) -> *mut u8 {
        self.gpu.as_ref().map_or(self.host.as_mut_ptr(), GpuBuffer::as_ptr)
    }

    fn read(&mut self) -> Result<&[u8]> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.copy_to(&mut self.host))?;
        Ok(&self.host)
    }
}

impl Bench {
    pub(super) fn new(args: &Args, job: Communicator, gpu: Option<Gpu>) -> Self {
        let Args { data, warmup, iters: iterations, .. } = *args;
        let (operation, datatype) = (args.operation(), args.datatype());
        Self { job, gpu, operation, datatype, data, warmup, iterations }
    }

    /// As in nccl-tests, `size` is that of the larger buffer, rounded down to whole blocks.
    pub fn measure(&mut self, size: usize) -> Result<Row> {
        let (Self { operation, datatype, .. }, ranks) = (&*self, self.job.ranks());
        let others = (ranks - 1) as f64 / ranks as f64;
        let (blocks, bus_share) = match operation {
            Operation::AllReduce(_) => (1, 2.0 * others),
            Operation::Broadcast { .. } | Operation::Reduce { .. } => (1, 1.0),
            _ => (ranks, others),
        };
        let count = size / datatype.size() / blocks;
        let bytes = count * datatype.size() * blocks;
        let call = Call { operation: *operation, datatype: *datatype, count };
        let mut run = |in_place| {
            let (seconds, wrong, route) = self.run(call, bytes, in_place)?;
            let algbw = bytes as f64 / seconds / 1e9;
            let timing = Timing {
                time_us: seconds * 1e6,
                algbw_gb_s: algbw,
                busbw_gb_s: algbw * bus_share,
                wrong,
            };
            Result::<_>::Ok((timing, route))
        };
        let ((out_of_place, route), (in_place, other_route)) = (run(false)?, run(true)?);
        let wrong = out_of_place.wrong.saturating_add(in_place.wrong);
        Ok(Row { bytes, count, wrong, route: route.max(other_route), out_of_place, in_place })
    }

    /// The mean time of a call, the wrong elements of all ranks, and this rank's route.
    fn run(
        &mut self,
        call: Call,
        bytes: usize,
        in_place: bool,
    ) -> Result<(f64, u64, Option<Route>)> {
        let (job, gpu) = (&mut self.job, self.gpu.as_ref());
        let (rank, ranks) = (job.rank(), job.ranks());
        let (input_len, output_len) = call.lens(rank, ranks)?;
        let (input_at, output_at) = if in_place { call.in_place_offsets(rank) } else { (0, 0) };
        let location = gpu.map_or(Location::Host, |gpu| Location::Cuda(gpu, null_mut()));
        let fill = |pattern: &Pattern, buffer: &mut [u8]| {
            pattern.fill(&mut buffer[input_at..][..input_len])
        };
        let prepare = |pattern: &Pattern| {
            let len = if in_place { bytes } else { input_len };
            let input = Buffer::new(len, gpu, |buffer| fill(pattern, buffer))?;
            let output = (!in_place).then(|| Buffer::new(output_len, gpu, |_| {}));
            Result::<_>::Ok((input, output.transpose()?))
        };
        let repeat =
            |job: &mut Communicator, (input, output): &mut (Buffer, Option<Buffer>), times| {
                let input = input.start();
                let output = output.as_mut().map_or(input, Buffer::start).wrapping_add(output_at);
                let (input, start) = (input.wrapping_add(input_at), Instant::now());
                // SAFETY: the buffers have the call's lengths, and are borrowed mutably.
                (0..times).try_for_each(|_| unsafe { job.run(call, input, output, location) })?;
                Result::<_>::Ok(start.elapsed())
            };

        let timed = Pattern::new(call, rank, Values::timed(call, ranks, self.data), input_len);
        let mut buffers = prepare(&timed)?;
        let mut time = |job: &mut Communicator, times| {
            if !in_place || call.operation.operator().is_none() {
                return repeat(job, &mut buffers, times);
            }
            // A reduction of its own results would soon send only infinities or zeros.
            let refill_and_call = |_| {
                buffers.0.rewrite(|buffer| fill(&timed, buffer))?;
                if bytes >= SLOW_REFILL_BYTES {
                    job.barrier()?;
                }
                repeat(job, &mut buffers, 1)
            };
            (0..times).map(refill_and_call).sum()
        };
        time(job, self.warmup)?;
        job.barrier()?;
        let mut seconds = [time(job, self.iterations)?.as_secs_f64() / self.iterations as f64];
        let route = job.route();

        // The timed calls have overwritten an input that is in place, and any poison.
        drop((buffers, timed));
        let checked = Pattern::new(call, rank, Values::checked(call, ranks, self.data), input_len);
        let mut buffers = prepare(&checked)?;
        repeat(job, &mut buffers, 1)?;
        let output = buffers.1.as_mut().unwrap_or(&mut buffers.0).read()?;
        let own = checked.count_wrong(&output[output_at..][..output_len]);
        let mut wrong = [own];
        job.all_reduce(&mut seconds, Operator::Average)?;
        job.all_reduce(&mut wrong, Operator::Sum)?;
        // A transport that spoils data may have spoilt the sum too.
        Ok((seconds[0], wrong[0].max(own), route))
    }
}
