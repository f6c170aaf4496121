//! The safe calls, on buffers that Rust owns.

use crate::call::{Call, DataType, Operation, Operator};
use crate::communicator::{Communicator, Location};
use crate::cuda::GpuBuffer;
use sealed::{Sealed, View};
use std::ptr::null_mut;
use weft_core::{Result, error};

mod sealed {
    use crate::communicator::Location;

    /// Other crates cannot implement these traits, since unsafe code trusts them.
    pub trait Sealed {}

    #[derive(Clone, Copy)]
    pub struct View<'a> {
        pub start: *mut u8,
        pub count: usize,
        pub location: Location<'a>,
    }
}

/// A type of element.
pub trait Element: Copy + Default + Sealed {
    /// Its name at run time.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($element:ty: $name:ident),*) => {$(
        impl Sealed for $element {}

        impl Element for $element {
            const TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(i8: I8, u8: U8, i32: I32, u32: U32, i64: I64, u64: U64);
elements!(half::f16: F16, half::bf16: Bf16, f32: F32, f64: F64);

/// A buffer: a slice, an array, a vector or a [`GpuBuffer`].
pub trait Elements: Sealed {
    /// What it holds.
    type Item: Element;
    #[doc(hidden)]
    fn view(&self) -> View<'_>;
    #[doc(hidden)]
    fn view_mut(&mut self) -> View<'_>;
}

macro_rules! host_buffers {
    ($($buffer:ty $(where $length:ident)?),*) => {$(
        impl<T: Element $(, const $length: usize)?> Sealed for $buffer {}

        impl<T: Element $(, const $length: usize)?> Elements for $buffer {
            type Item = T;

            fn view(&self) -> View<'_> {
                let start = self.as_ptr().cast_mut().cast();
                View { start, count: self.len(), location: Location::Host }
            }

            fn view_mut(&mut self) -> View<'_> {
                View { start: self.as_mut_ptr().cast(), count: self.len(), location: Location::Host }
            }
        }
    )*};
}
host_buffers!([T], Vec<T>, [T; N] where N);

impl<T: Element> Sealed for GpuBuffer<T> {}

impl<T: Element> Elements for GpuBuffer<T> {
    type Item = T;

    fn view(&self) -> View<'_> {
        let location = Location::Cuda(self.gpu(), null_mut());
        View { start: self.as_ptr().cast(), count: self.len(), location }
    }

    fn view_mut(&mut self) -> View<'_> {
        self.view()
    }
}

/// The buffers of a collective: `(&input, &mut output)`, or `&mut buffer` to work in place.
///
/// In place, an all-gather's input and a reduce-scatter's output are this rank's block of the
/// buffer. A buffer that this rank does not use, such as a broadcast's input, may be empty.
pub trait Operands: Sealed {
    /// What they hold.
    type Item: Element;
    /// The input, unless in place, and the output.
    #[doc(hidden)]
    fn views(&mut self) -> (Option<View<'_>>, View<'_>);
}

impl<B: Elements + ?Sized> Sealed for &mut B {}

impl<B: Elements + ?Sized> Operands for &mut B {
    type Item = B::Item;

    fn views(&mut self) -> (Option<View<'_>>, View<'_>) {
        (None, self.view_mut())
    }
}

impl<A: ?Sized, B: ?Sized> Sealed for (&A, &mut B) {}

impl<A: Elements + ?Sized, B: Elements<Item = A::Item> + ?Sized> Operands for (&A, &mut B) {
    type Item = A::Item;

    fn views(&mut self) -> (Option<View<'_>>, View<'_>) {
        (Some(self.0.view()), self.1.view_mut())
    }
}

impl Communicator {
    /// Gives every rank the combination of all inputs, with the same bits on each.
    pub fn all_reduce(&mut self, operands: impl Operands, operator: Operator) -> Result<()> {
        self.collective(Operation::AllReduce(operator), operands)
    }

    /// Gives every rank all inputs, in the order of ranks.
    pub fn all_gather(&mut self, operands: impl Operands) -> Result<()> {
        self.collective(Operation::AllGather, operands)
    }

    /// Combines all inputs, and gives each rank its block of the result.
    pub fn reduce_scatter(&mut self, operands: impl Operands, operator: Operator) -> Result<()> {
        self.collective(Operation::ReduceScatter(operator), operands)
    }

    /// Gives every rank the input of `root`.
    pub fn broadcast(&mut self, operands: impl Operands, root: usize) -> Result<()> {
        self.collective(Operation::Broadcast { root }, operands)
    }

    /// Gives `root` the combination of all inputs.
    pub fn reduce(
        &mut self,
        operands: impl Operands,
        operator: Operator,
        root: usize,
    ) -> Result<()> {
        self.collective(Operation::Reduce { operator, root }, operands)
    }

    /// Makes block j of rank i's input block i of rank j's output.
    pub fn all_to_all(&mut self, operands: impl Operands) -> Result<()> {
        self.collective(Operation::AllToAll, operands)
    }

    /// Sends to the rank `to`. It may wait until that rank receives.
    pub fn send<B: Elements + ?Sized>(&mut self, input: &B, to: usize) -> Result<()> {
        let input = input.view();
        let call =
            Call { operation: Operation::Send { to }, datatype: B::Item::TYPE, count: input.count };
        self.apart(call, input, input)
    }

    /// Fills `output` with the next message from the rank `from`, which must be just as long.
    pub fn receive<B: Elements + ?Sized>(&mut self, output: &mut B, from: usize) -> Result<()> {
        let (operation, output) = (Operation::Receive { from }, output.view_mut());
        self.apart(Call { operation, datatype: B::Item::TYPE, count: output.count }, output, output)
    }

    /// Sends and receives at once, so that ranks which all do so never wait for one another.
    pub fn send_receive<A: Elements + ?Sized, B: Elements<Item = A::Item> + ?Sized>(
        &mut self,
        (input, to): (&A, usize),
        (output, from): (&mut B, usize),
    ) -> Result<()> {
        let (input, output) = (input.view(), output.view_mut());
        let operation = Operation::SendReceive { to, from, received: output.count };
        self.apart(Call { operation, datatype: A::Item::TYPE, count: input.count }, input, output)
    }

    fn collective<O: Operands>(&mut self, operation: Operation, mut operands: O) -> Result<()> {
        let (input, output) = operands.views();
        let (whole, blocks) = match operation {
            Operation::AllGather | Operation::AllToAll => (output.count, self.ranks()),
            Operation::ReduceScatter(_) => (input.unwrap_or(output).count, self.ranks()),
            Operation::Reduce { .. } => (input.unwrap_or(output).count, 1),
            _ => (output.count, 1),
        };
        if whole % blocks != 0 {
            return Err(error!(Argument, "{whole} elements do not divide among {blocks} ranks"));
        }
        let call = Call { operation, datatype: O::Item::TYPE, count: whole / blocks };
        if let Some(input) = input {
            return self.apart(call, input, output);
        }
        let (input_at, output_at) = call.in_place_offsets(self.rank());
        let at = |offset| output.start.wrapping_add(offset);
        // SAFETY: the count makes the larger side the whole buffer, which is borrowed mutably.
        unsafe { self.run(call, at(input_at), at(output_at), output.location) }
    }

    /// `output` must come from a mutable borrow, unless the call has no output.
    fn apart(&mut self, call: Call, input: View<'_>, output: View<'_>) -> Result<()> {
        let (input_len, output_len) = call.lens(self.rank(), self.ranks())?;
        let (reads, writes) = match call.operation {
            Operation::Broadcast { root } => (root == self.rank(), true),
            Operation::Reduce { root, .. } => (true, root == self.rank()),
            Operation::Send { .. } => (true, false),
            Operation::Receive { .. } => (false, true),
            _ => (true, true),
        };
        let sides = [("input", input, input_len, reads), ("output", output, output_len, writes)];
        for (name, view, len, is_used) in sides {
            let (found, needed) = (view.count, len / call.datatype.size());
            if found != needed && is_used {
                return Err(error!(
                    Argument,
                    "the {name} has {found} elements, and needs {needed}"
                ));
            }
        }
        match (input.location, output.location) {
            (Location::Host, Location::Host) => {}
            (Location::Cuda(one, _), Location::Cuda(other, _)) if one == other => {}
            _ => return Err(error!(Argument, "put the input and the output on the same device")),
        }
        // SAFETY: both views are borrowed, and are long enough.
        unsafe { self.run(call, input.start, output.start, output.location) }
    }
}
