//! Ratio and speed on one core, for each instruction set and beside zstd and LZ4.
//!
//! `make bench-codec ARGS="--block-kib 32 --cached"`. Without `--cached`, tensors are read from and
//! written to memory that is in no cache, as a GPU's buffers are.
#![allow(clippy::print_stdout, clippy::print_stderr)]

#[path = "../src/samples.rs"]
mod samples;

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libloading::Library;
use samples::{Random, Sample};
use weft_codec::{InstructionSet, MAX_BLOCK};

/// The bytes in one timed run. It is short, so that the best of them is one that nothing disturbed.
const RUN: usize = 2 << 20;
const RUNS: usize = 32;
/// Runs take turns in this much memory, which is meant to exceed the caches.
const UNCACHED: usize = 256 << 20;

type Compress = dyn Fn(&[u8], &mut [u8]) -> Option<usize>;
type Decompress = dyn Fn(&[u8], &mut [u8]);

struct Codec {
    name: &'static str,
    compress: Box<Compress>,
    decompress: Box<Decompress>,
}

fn weft(set: InstructionSet) -> Codec {
    Codec {
        name: set.name(),
        compress: Box::new(move |source, block| set.compress(source, block)),
        decompress: Box::new(move |block, out| set.decompress(block, out).unwrap()),
    }
}

/// A function of one of the system's libraries, which stays loaded. Using these spares every build
/// of the tests from compiling zstd.
///
/// # Safety
///
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &str, name: &str) -> Result<F, libloading::Error> {
    // SAFETY: loading either library runs nothing with a precondition.
    let library = Box::leak(Box::new(unsafe { Library::new(library) }?));
    // SAFETY: the caller vouches for the type.
    Ok(*unsafe { library.get::<F>(name) }?)
}

fn zstd() -> Result<Codec, libloading::Error> {
    const LIBRARY: &str = "libzstd.so.1";
    type Context = *mut std::ffi::c_void;
    type Create = unsafe extern "C" fn() -> Context;
    type Pack = unsafe extern "C" fn(Context, *mut u8, usize, *const u8, usize, c_int) -> usize;
    type Unpack = unsafe extern "C" fn(Context, *mut u8, usize, *const u8, usize) -> usize;
    // SAFETY: the types are those of zstd.h, each buffer is passed with its own length, and the
    // contexts are never freed.
    unsafe {
        let packer = function::<Create>(LIBRARY, "ZSTD_createCCtx")?();
        let unpacker = function::<Create>(LIBRARY, "ZSTD_createDCtx")?();
        assert!(!packer.is_null() && !unpacker.is_null());
        let pack: Pack = function(LIBRARY, "ZSTD_compressCCtx")?;
        let unpack: Unpack = function(LIBRARY, "ZSTD_decompressDCtx")?;
        Ok(Codec {
            name: "zstd -1",
            compress: Box::new(move |source, block| {
                let len =
                    pack(packer, block.as_mut_ptr(), block.len(), source.as_ptr(), source.len(), 1);
                // Errors are huge lengths.
                (len < source.len()).then_some(len)
            }),
            decompress: Box::new(move |block, out| {
                unpack(unpacker, out.as_mut_ptr(), out.len(), block.as_ptr(), block.len());
            }),
        })
    }
}

fn lz4() -> Result<Codec, libloading::Error> {
    const LIBRARY: &str = "liblz4.so.1";
    type Convert = unsafe extern "C" fn(*const u8, *mut u8, c_int, c_int) -> c_int;
    // SAFETY: the type is that of lz4.h, and each buffer is passed with its own length.
    unsafe {
        let call = |convert: Convert, from: &[u8], to: &mut [u8]| {
            convert(from.as_ptr(), to.as_mut_ptr(), from.len() as c_int, to.len() as c_int) as usize
        };
        let pack = function(LIBRARY, "LZ4_compress_default")?;
        let unpack = function(LIBRARY, "LZ4_decompress_safe")?;
        Ok(Codec {
            name: "LZ4",
            compress: Box::new(move |source, block| {
                Some(call(pack, source, block)).filter(|len| (1..source.len()).contains(len))
            }),
            decompress: Box::new(move |block, out| {
                call(unpack, block, out);
            }),
        })
    }
}

/// Copies of one tensor, which successive runs take in turn.
struct Memory {
    bytes: Vec<u8>,
    turn: usize,
}

impl Memory {
    fn next(&mut self) -> &mut [u8] {
        let copies = self.bytes.len() / RUN;
        self.turn = (self.turn + 1) % copies;
        &mut self.bytes[self.turn * RUN..][..RUN]
    }

    fn best_time(&mut self, mut run: impl FnMut(&mut [u8])) -> Duration {
        let times = (0..RUNS).map(|_| {
            let start = Instant::now();
            run(self.next());
            start.elapsed()
        });
        times.min().expect("there are runs")
    }
}

/// A cell of the table.
fn measure(codec: &Codec, tensor: &[u8], block_len: usize, memory: &mut Memory) -> String {
    let mut block = vec![0; 2 * block_len];
    let blocks: Vec<_> = tensor
        .chunks(block_len)
        .map(|source| (codec.compress)(source, &mut block).map(|len| block[..len].to_vec()))
        .collect();
    let sent = blocks.iter().zip(tensor.chunks(block_len));
    let sent: usize = sent.map(|(block, source)| block.as_deref().unwrap_or(source).len()).sum();
    let ratio = RUN as f64 / sent as f64;
    let rate = |time: Duration| RUN as f64 / time.as_nanos() as f64;

    let compressing = memory.best_time(|tensor| {
        for source in tensor.chunks(block_len) {
            std::hint::black_box((codec.compress)(source, &mut block));
        }
    });
    // A speed of decoding would be partly that of doing nothing.
    if blocks.contains(&None) {
        return format!("{ratio:.2}x {:.1} / -", rate(compressing));
    }
    let decompress = |out: &mut [u8]| {
        for (block, out) in blocks.iter().flatten().zip(out.chunks_mut(block_len)) {
            (codec.decompress)(block, out);
        }
    };
    let mut out = vec![0xa5; RUN];
    decompress(&mut out);
    assert!(out == tensor, "{} changed the data", codec.name);
    let decompressing = memory.best_time(decompress);
    format!("{ratio:.2}x {:.1} / {:.1}", rate(compressing), rate(decompressing))
}

fn main() {
    let mut block_len = 64 << 10;
    let mut memory_len = UNCACHED;
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--block-kib" => {
                let kib = arguments.next().and_then(|kib| kib.parse::<usize>().ok());
                let kib = kib.filter(|kib| (1..=MAX_BLOCK >> 10).contains(kib));
                block_len = kib.expect("--block-kib takes a number from 1 to 128") << 10;
            }
            "--cached" => memory_len = RUN,
            // Cargo passes this.
            "--bench" => {}
            _ => panic!("unknown argument {argument}: there are --block-kib N and --cached"),
        }
    }

    let mut codecs: Vec<_> = InstructionSet::available().map(weft).collect();
    for (package, codec) in [("libzstd1", zstd()), ("liblz4-1", lz4())] {
        match codec {
            Ok(codec) => codecs.push(codec),
            Err(error) => eprintln!("Install {package} to compare with it: {error}"),
        }
    }

    println!("Ratio, and GB/s to compress / decompress, in blocks of {} KiB.\n", block_len >> 10);
    let print_row = |name: &str, cells: Vec<String>| {
        let cells: String = cells.iter().map(|cell| format!(" {cell:<19} |")).collect();
        println!("| {name:<23} |{cells}");
    };
    print_row("Data", codecs.iter().map(|codec| codec.name.into()).collect());
    print_row("---", vec!["---".into(); codecs.len()]);
    let mut memory = Memory { bytes: vec![0; memory_len], turn: 0 };
    for sample @ Sample(name, _) in samples::ALL {
        let tensor = sample.generate(&mut Random(1), RUN);
        for _ in 0..memory_len / RUN {
            memory.next().copy_from_slice(&tensor);
        }
        let cells = codecs.iter().map(|codec| measure(codec, &tensor, block_len, &mut memory));
        print_row(name, cells.collect());
    }
}
