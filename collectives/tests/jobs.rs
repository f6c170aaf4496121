//! The safe API and its failures, with a thread for each rank, over TCP on loopback.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;
use weft_collectives::{Communicator, Launch, Operator, bf16};
use weft_core::{Env, Error, ErrorKind, Report, Result};
use weft_testing::hosts::isolated;

/// More elements than a label carries, and than one wave does.
const LARGE: usize = 1_200_001;

fn join(launch: Launch) -> Result<Communicator> {
    let env = Env::default().with("WEFT_TRANSPORT", "tcp").with("NCCL_SOCKET_IFNAME", "=lo");
    Communicator::new(weft_bundle::open(&env, &mut Report::default())?, launch)
}

fn each<T: Send>(launches: Vec<Launch>, body: impl Fn(Launch) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = launches.into_iter().map(|one| scope.spawn(|| body(one))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn job<T: Send>(ranks: usize, body: impl Fn(Communicator) -> T + Sync) -> Vec<T> {
    each(Launch::local(ranks).unwrap(), |launch| body(join(launch).unwrap()))
}

fn impatient(launches: Vec<Launch>) -> Vec<Launch> {
    launches.into_iter().map(|launch| launch.with_timeout(Duration::from_secs(6))).collect()
}

#[track_caller]
fn assert_all_say(errors: impl IntoIterator<Item = Error>, parts: &[&str]) {
    for error in errors {
        assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    }
}

#[test]
fn each_call_takes_slices_apart_or_in_place() {
    job(3, |mut job| -> Result<()> {
        let rank = job.rank() as i32;
        let (mut one, mut three) = ([0], [0; 3]);
        job.all_gather((&[rank], &mut three))?;
        assert_eq!(three, [0, 1, 2]);
        job.reduce_scatter((&three, &mut one), Operator::Sum)?;
        assert_eq!(one, [3 * rank]);
        job.all_to_all(&mut three[..])?;
        assert_eq!(three, [rank; 3]);
        job.all_gather(&mut three)?;
        job.reduce_scatter(&mut three, Operator::Product)?;
        assert_eq!(three[job.rank()], rank.pow(3));
        job.broadcast(&mut one, 2)?;
        job.reduce(&mut one, Operator::Sum, 1)?;
        assert_eq!(one, [if rank == 1 { 18 } else { 6 }]);
        let mut short = vec![bf16::from_f32(rank as f32)];
        job.all_reduce(&mut short, Operator::Average)?;
        assert_eq!(short, [bf16::ONE]);
        job.barrier()
    })
    .into_iter()
    .for_each(Result::unwrap);
}

#[test]
fn inexact_sums_have_the_same_bits_on_every_rank_and_run() {
    let run = || {
        job(5, |mut job| {
            [100, 50_000].map(|count| {
                let value = |index: usize| 1.0 / (1 + index + 977 * job.rank()) as f32;
                let mut data: Vec<_> = (0..count).map(value).collect();
                job.all_reduce(&mut data, Operator::Sum).unwrap();
                data
            })
        })
    };
    let all = [run(), run()].concat();
    assert!(all.iter().all(|sums| *sums == all[0]));
}

#[test]
fn messages_go_round_a_ring_and_pair_with_plain_sends_and_receives() {
    job(3, |mut job| {
        let (rank, next, last) = (job.rank(), (job.rank() + 1) % 3, (job.rank() + 2) % 3);
        let message = |from: usize, count| (0..count).map(|at| (3 * at + from) as u32).collect();
        for count in [0, 5, LARGE] {
            let (ours, mut got): (Vec<_>, _) = (message(rank, count), vec![0; count]);
            job.send_receive((&ours, next), (&mut got, last)).unwrap();
            assert!(got == message(last, count));
            job.send_receive((&ours, rank), (&mut got, rank)).unwrap();
            assert!(got == ours);
            match rank {
                0 => job.send_receive((&ours, 1), (&mut got, 1)).unwrap(),
                1 => job.receive(&mut got, 0).and_then(|()| job.send(&ours, 0)).unwrap(),
                _ => continue,
            }
            assert!(got == message(1 - rank, count));
        }
    });
}

#[test]
fn a_bad_argument_is_refused_and_the_job_goes_on() {
    job(2, |mut job| {
        let rank = job.rank();
        for (refused, reason) in [
            (
                job.all_reduce((&[1u8; 3], &mut [0; 4]), Operator::Sum),
                "has 3 elements, and needs 4",
            ),
            (job.all_gather((&[1u8; 3], &mut Vec::new())), "has 3 elements, and needs 0"),
            (job.reduce((&[0u8; 0], &mut [0; 2]), Operator::Sum, rank), "has 2 elements"),
            (job.all_to_all(&mut [0u8; 3]), "do not divide among 2"),
            (job.broadcast(&mut [0u8], 2), "no rank 2"),
            (job.send(&[0u8], rank), "to itself"),
        ] {
            assert_eq!(refused.as_ref().unwrap_err().kind(), ErrorKind::Argument);
            assert_all_say(refused.err(), &[reason]);
        }
        job.barrier().unwrap();
    });
}

#[test]
fn ranks_that_disagree_all_hear_both_sides() {
    type Odd = fn(&mut Communicator) -> Result<()>;
    let odd_calls: [(Odd, &str); 6] = [
        (|job| job.all_reduce(&mut [0f32; 11], Operator::Sum), "all-reduce (sum) of 11 f32"),
        (|job| job.all_reduce(&mut vec![0f32; LARGE], Operator::Sum), "of 1200001 f32"),
        (|job| job.all_reduce(&mut [0i32; 10], Operator::Sum), "of 10 i32"),
        (|job| job.all_reduce(&mut [0f32; 10], Operator::Max), "(max)"),
        (|job| job.broadcast(&mut [0f32; 10], 4), "broadcast of 10 f32 with root 4"),
        (Communicator::barrier, "barrier"),
    ];
    for (odd_call, words) in odd_calls {
        let errors = job(5, |mut job| {
            let error = match job.rank() {
                3 => odd_call(&mut job).unwrap_err(),
                _ => job.all_reduce(&mut [0f32; 10], Operator::Sum).unwrap_err(),
            };
            assert_eq!(error.kind(), ErrorKind::Usage);
            assert_all_say(job.barrier().err(), &["an earlier call failed", words]);
            error
        });
        assert_all_say(errors, &["rank 3 called", words, "all-reduce (sum) of 10 f32"]);
    }
}

#[test]
fn a_message_of_another_length_fails_both_ends_and_fills_nothing() {
    let errors = job(2, |mut job| {
        let mut data = vec![job.rank() as u8; LARGE - job.rank()];
        let result = if job.rank() == 0 { job.send(&data, 1) } else { job.receive(&mut data, 0) };
        assert!(data.iter().all(|&byte| byte == job.rank() as u8));
        result.unwrap_err()
    });
    assert_all_say(errors, &["of 1200001 u8", "of 1200000 u8"]);
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    isolated(|| {
        thread::scope(|scope| {
            for (missing, port) in [(0, 4000), (2, 5000)] {
                let launch = move |rank| Launch::new(rank, 4, "127.0.0.1", port).unwrap();
                let launches =
                    impatient((0..4).filter(|&rank| rank != missing).map(launch).collect());
                scope.spawn(move || {
                    let errors = each(launches, |launch| join(launch).err().unwrap());
                    assert_all_say(errors, &[&format!("rank {missing} never arrived")]);
                });
            }
        });
    });
}

#[test]
fn a_rank_that_never_calls_is_named() {
    let done = Barrier::new(4);
    let errors = each(impatient(Launch::local(4).unwrap()), |launch| {
        let mut job = join(launch).unwrap();
        let error = (job.rank() != 2).then(|| job.barrier().err());
        done.wait();
        error.map(Option::unwrap)
    });
    assert_all_say(errors.into_iter().flatten(), &["no answer from rank 2:"]);
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    for leaver in [0, 3] {
        let errors = job(4, |mut job| (job.rank() != leaver).then(|| job.barrier().unwrap_err()));
        assert_all_say(errors.into_iter().flatten(), &[&format!("rank {leaver}")]);
    }
}

#[test]
fn launches_that_conflict_are_refused() {
    isolated(|| {
        for (port, places, words) in [
            (4000, vec![(0, 2), (1, 3)], "rank 1 expects 3 ranks, but rank 0 expects 2"),
            (5000, vec![(0, 3), (1, 3), (1, 3)], "two processes claim to be rank 1"),
        ] {
            let launch = |(rank, ranks)| Launch::new(rank, ranks, "127.0.0.1", port).unwrap();
            let launches = places.into_iter().map(launch).collect();
            assert_all_say(each(launches, |launch| join(launch).err().unwrap()), &[words]);
        }
    });
}

#[test]
fn strangers_on_the_port_and_at_the_door_do_not_stop_a_job() {
    isolated(|| {
        let _framework = TcpListener::bind("127.0.0.1:4000").unwrap();
        let launches = (0..2).map(|rank| Launch::new(rank, 2, "127.0.0.1", 4000).unwrap());
        each(launches.collect(), |launch| {
            let mut strangers = Vec::new();
            while launch.rank() == 1 && strangers.len() < 40 {
                let Ok(mut stranger) = TcpStream::connect("127.0.0.1:4001") else { continue };
                let words: [&[u8]; 4] =
                    [b"", b"GET / HTTP/1.0\r\n\r\n", &[0xff; 8], &[1, 0, 0, 0, 1]];
                stranger.write_all(words[strangers.len() % 4]).unwrap();
                strangers.push(stranger);
            }
            join(launch).unwrap().barrier().unwrap();
        });
    });
}

#[test]
fn a_server_that_moved_is_found_after_the_first_port_is_free_again() {
    isolated(|| {
        let neighbour = TcpListener::bind("127.0.0.1:4000").unwrap();
        let meet = |rank| join(Launch::new(rank, 2, "127.0.0.1", 4000).unwrap())?.barrier();
        let first = thread::spawn(move || meet(0));
        while TcpStream::connect("127.0.0.1:4001").is_err() && !first.is_finished() {}
        drop(neighbour);
        meet(1).and(first.join().unwrap()).unwrap();
    });
}

#[test]
fn a_receive_from_a_rank_that_has_left_names_it() {
    let done = Barrier::new(2);
    let errors = each(impatient(Launch::local(3).unwrap()), |launch| {
        let mut job = join(launch).unwrap();
        let error = (job.rank() < 2).then(|| job.receive(&mut [0u8], 2).unwrap_err());
        error.inspect(|_| _ = done.wait())
    });
    assert_all_say(errors.into_iter().flatten(), &["rank 2 left the job"]);
}

#[test]
fn each_launcher_gives_a_rank_and_bad_settings_are_named() {
    let launch = |settings: &str| {
        let pairs = settings.split_whitespace().filter_map(|pair| pair.split_once('='));
        Launch::from_env(&pairs.fold(Env::default(), |env, (name, value)| env.with(name, value)))
    };
    let slurm = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=1 MASTER_ADDR=a MASTER_PORT=7000";
    for (more, expected) in [
        ("", (1, 2, 1, 7000)),
        ("PMI_RANK=3 PMI_SIZE=4", (3, 4, 0, 7000)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2, 1, 7000)),
        ("ENVIRONMENT=BATCH SLURM_STEP_ID=0", (1, 2, 1, 7000)),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2",
            (5, 6, 2, 7000),
        ),
        ("RANK=7 WORLD_SIZE=8 LOCAL_RANK=3 TORCHELASTIC_RUN_ID=none", (7, 8, 3, 7001)),
    ] {
        let found = launch(&format!("{slurm} {more}")).unwrap();
        assert_eq!((found.rank(), found.ranks(), found.local_rank(), found.port()), expected);
    }
    for (settings, words) in [
        ("", "has no rank"),
        ("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=8", "has no rank"),
        ("RANK=0", "set WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=a", "no rank 2 among 2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=http", "MASTER_PORT=http"),
        ("RANK=0 WORLD_SIZE=1 WEFT_TIMEOUT=soon", "WEFT_TIMEOUT=soon"),
    ] {
        assert_all_say([launch(settings).unwrap_err()], &[words]);
    }
}

#[test]
fn the_example_runs() {
    isolated(|| {
        // Cargo builds it beside the tests, unless they are chosen by name.
        let example = std::env::current_exe().unwrap().with_file_name("../examples/average");
        let output = weft_testing::mpirun(3).arg(example).output().unwrap();
        assert_eq!(output.stdout, b"the average of 3 ranks is 1\n", "{output:?}");
    });
}

#[test]
fn a_forked_child_can_neither_use_nor_end_its_parents_job() {
    isolated(|| {
        job(2, |mut job| {
            job.barrier().unwrap();
            // SAFETY: the child leaves through `_exit`, and `status` is valid.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    let is_refused =
                        job.barrier().is_err_and(|it| it.to_string().contains("forked"));
                    drop(job);
                    libc::_exit(i32::from(!is_refused));
                }
                let mut status = -1;
                libc::waitpid(child, &mut status, 0);
                assert_eq!(status, 0);
            }
            // Long enough for the other rank to listen for news of a departure.
            thread::sleep(Duration::from_millis(200) * job.rank() as u32);
            let mut data = vec![1; LARGE];
            job.all_reduce(&mut data, Operator::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 2));
        });
    });
}
