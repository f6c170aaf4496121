//! What a rank asks for, and the label by which ranks check that they ask for the same.

use std::fmt;
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is the Rust type of that name")]
pub enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
}

impl DataType {
    /// Every type, in the order of NCCL's numbers for them.
    pub const ALL: &[Self] = {
        use DataType::*;
        &[I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16]
    };

    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Its name in Rust, such as `f32`.
    pub fn name(self) -> &'static str {
        ["i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16"][self as usize]
    }
}

/// How elements are combined. Integers wrap, and a NaN in gives a NaN out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operator {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// The sum, divided by the number of ranks. Integers round towards zero.
    Average,
}

impl Operator {
    /// Every operator, in the order of NCCL's numbers for them.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Max, Self::Min, Self::Average];

    /// Its name in nccl-tests, such as `prod`.
    pub fn name(self) -> &'static str {
        ["sum", "prod", "max", "min", "avg"][self as usize]
    }
}

/// What to do. A *block* is [`Call::count`] elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are explained with their variants")]
pub enum Operation {
    /// Every rank gets the combination of every rank's block.
    AllReduce(Operator),
    /// Every rank gets every rank's block, in the order of ranks.
    AllGather,
    /// Each rank gives one block for each rank, and gets the combination of those meant for it.
    ReduceScatter(Operator),
    /// Every rank gets the block of `root`. Other ranks have no input.
    Broadcast { root: usize },
    /// `root` gets the combination of every rank's block. Other ranks have no output.
    Reduce { operator: Operator, root: usize },
    /// Each rank gives one block for each rank, and gets those meant for it.
    AllToAll,
    /// Returns once every rank has called it.
    Barrier,
    /// Sends a block to the rank `to`.
    Send { to: usize },
    /// Receives a block from the rank `from`.
    Receive { from: usize },
    /// Sends a block to `to`, and meanwhile receives `received` elements from `from`.
    SendReceive { to: usize, from: usize, received: usize },
}

impl Operation {
    /// How it combines elements, if it does.
    pub fn operator(self) -> Option<Operator> {
        match self {
            Self::AllReduce(operator)
            | Self::ReduceScatter(operator)
            | Self::Reduce { operator, .. } => Some(operator),
            _ => None,
        }
    }

    /// Its root, if it has one.
    pub fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root } | Self::Reduce { root, .. } => Some(root),
            _ => None,
        }
    }

    pub(crate) fn is_collective(self) -> bool {
        !matches!(self, Self::Send { .. } | Self::Receive { .. } | Self::SendReceive { .. })
    }
}

/// One operation, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What to do.
    pub operation: Operation,
    /// The type of the elements.
    pub datatype: DataType,
    /// The elements in one block, as NCCL counts them.
    pub count: usize,
}

impl Call {
    /// The bytes of input and of output at `rank`. Fails if the call makes no sense there.
    pub fn lens(&self, rank: usize, ranks: usize) -> Result<(usize, usize)> {
        use Operation::*;
        let (named, input, output) = match self.operation {
            AllReduce(_) => (0, 1, 1),
            AllGather => (0, 1, ranks),
            ReduceScatter(_) => (0, ranks, 1),
            Broadcast { root } => (root, usize::from(rank == root), 1),
            Reduce { root, .. } => (root, 1, usize::from(rank == root)),
            AllToAll => (0, ranks, ranks),
            Barrier => (0, 0, 0),
            Send { to } => (to, 1, 0),
            Receive { from } => (from, 0, 1),
            SendReceive { to, from, .. } => (to.max(from), 1, 1),
        };
        if named >= ranks {
            return Err(error!(Argument, "there is no rank {named} among {ranks}"));
        }
        let bytes = |count: usize, blocks: usize| {
            let bytes = count.checked_mul(blocks * self.datatype.size());
            bytes.filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or_else(|| {
                error!(Argument, "{count} elements are more than memory holds; check the count")
            })
        };
        let received = match self.operation {
            SendReceive { received, .. } => received,
            _ => self.count,
        };
        Ok((bytes(self.count, input)?, bytes(received, output)?))
    }

    /// Where the input and the output start within one buffer that holds both.
    pub fn in_place_offsets(&self, rank: usize) -> (usize, usize) {
        match self.operation {
            Operation::AllGather => (rank * self.block(), 0),
            Operation::ReduceScatter(_) => (0, rank * self.block()),
            _ => (0, 0),
        }
    }

    pub(crate) fn block(&self) -> usize {
        self.count * self.datatype.size()
    }

    pub(crate) fn label(&self) -> Label {
        use Operation::*;
        let operation: u8 = match self.operation {
            AllReduce(_) => 0,
            AllGather => 1,
            ReduceScatter(_) => 2,
            Broadcast { .. } => 3,
            Reduce { .. } => 4,
            AllToAll => 5,
            Barrier => BARRIER,
            Send { .. } | Receive { .. } | SendReceive { .. } => 7,
        };
        let mut label = [0; Label::LEN];
        Writer::new(&mut label)
            .put(operation)
            .put(self.datatype as u8)
            .put(self.operation.operator().map_or(u16::MAX, |operator| operator as u16))
            .put(self.operation.root().map_or(u32::MAX, |root| root as u32))
            .put(self.count as u64);
        Label(label)
    }
}

const BARRIER: u8 = 6;
const OPERATIONS: [&str; 8] = [
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "broadcast",
    "reduce",
    "all-to-all",
    "barrier",
    "send or receive",
];

/// All that must be equal in the calls of two ranks. It leads their first messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Label(pub [u8; Self::LEN]);

impl Label {
    pub const LEN: usize = 16;

    /// `None` for bytes that are no label: a peer sent them.
    fn describe(&self) -> Option<String> {
        let mut fields = Reader::new(&self.0);
        let (operation, datatype): (u8, u8) = (fields.get().ok()?, fields.get().ok()?);
        let (operator, root): (u16, u32) = (fields.get().ok()?, fields.get().ok()?);
        let count: u64 = fields.get().ok()?;
        let mut text = OPERATIONS.get(usize::from(operation))?.to_string();
        if let Some(operator) = Operator::ALL.get(usize::from(operator)) {
            text += &format!(" ({})", operator.name());
        }
        if operation != BARRIER {
            text += &format!(" of {count} {}", DataType::ALL.get(usize::from(datatype))?.name());
        }
        Some(if root == u32::MAX { text } else { format!("{text} with root {root}") })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe().as_deref().unwrap_or("something unknown"))
    }
}
