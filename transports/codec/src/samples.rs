//! Seeded stand-ins for training traffic, shared by the tests and the benchmark.

pub struct Random(pub u64);

impl Random {
    /// SplitMix64.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    fn gaussian(&mut self) -> f32 {
        let mut uniform = || (self.below(1 << 24) + 1) as f32 / (1 << 24) as f32;
        (-2.0 * uniform().ln()).sqrt() * (std::f32::consts::TAU * uniform()).cos()
    }

    fn weight(&mut self) -> f32 {
        0.02 * self.gaussian()
    }
}

/// A name, and a function that appends some more of such data.
#[derive(Clone, Copy)]
pub struct Sample(pub &'static str, pub fn(&mut Random, &mut Vec<u8>));

impl Sample {
    pub fn generate(self, random: &mut Random, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            self.1(random, &mut bytes);
        }
        bytes.truncate(len);
        bytes
    }
}

pub const BF16: Sample = Sample("bf16", |random, out| out.extend(bf16(random.weight())));
pub const FP16: Sample =
    Sample("fp16", |random, out| out.extend(narrow(random.weight(), 5, 10).to_le_bytes()));
pub const FP8: Sample =
    Sample("fp8 (e4m3)", |random, out| out.push(narrow(64.0 * random.gaussian(), 4, 3) as u8));
pub const WIDENED: Sample = Sample("bf16 widened to fp32", |random, out| sum(random, 1, out));
pub const SUMS_OF_2: Sample = Sample("sums of two of those", |random, out| sum(random, 2, out));
pub const SUMS_OF_8: Sample = Sample("sums of eight", |random, out| sum(random, 8, out));
pub const FP32: Sample = Sample("fp32", |random, out| out.extend(random.weight().to_le_bytes()));
pub const ZEROS: Sample = Sample("zeros", |_, out| out.extend([0; 8]));
pub const NOISE: Sample =
    Sample("random bytes", |random, out| out.extend(random.bits().to_le_bytes()));

/// Widened values in rows of different scales, of which one in 16 is zero.
pub const ROWS: Sample = Sample("widened, in uneven rows", |random, out| {
    let scale = if random.below(16) == 0 { 0.0 } else { 1e-4 * random.gaussian().exp2() };
    for _ in 0..384 {
        // Adding zero turns −0 into 0.
        out.extend((round_to_bf16(scale * random.gaussian()) + 0.0).to_le_bytes());
    }
});

/// NCCL's LL protocol follows every four bytes with a flag.
pub const LL: Sample = Sample("bf16 with LL flags", |random, out| {
    out.extend([bf16(random.weight()), bf16(random.weight())].as_flattened());
    out.extend(0x1234_u32.to_le_bytes());
});

pub const ALL: [Sample; 11] =
    [BF16, FP16, FP8, WIDENED, ROWS, SUMS_OF_2, SUMS_OF_8, FP32, LL, ZEROS, NOISE];

fn sum(random: &mut Random, ranks: usize, out: &mut Vec<u8>) {
    let sum: f32 = (0..ranks).map(|_| round_to_bf16(random.weight())).sum();
    out.extend(sum.to_le_bytes());
}

fn round_to_bf16(value: f32) -> f32 {
    f32::from_bits((value.to_bits() + 0x8000) & 0xffff_0000)
}

fn bf16(value: f32) -> [u8; 2] {
    ((round_to_bf16(value).to_bits() >> 16) as u16).to_le_bytes()
}

/// The bits of `value`, which must not overflow, in a type with fields of these sizes.
fn narrow(value: f32, exponent_bits: u32, mantissa_bits: u32) -> u16 {
    // Scaling gives the exponent the narrow type's bias, and makes its denormals too.
    let bias = (1 << (exponent_bits - 1)) - 1;
    let scaled = value.abs() * f32::from_bits(bias << 23);
    let dropped = 23 - mantissa_bits;
    let magnitude = (scaled.to_bits() + (1 << (dropped - 1))) >> dropped;
    (u32::from(value < 0.0) << (exponent_bits + mantissa_bits) | magnitude) as u16
}
