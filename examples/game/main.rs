//! A tiny game server. It answers each UDP packet and each TCP line, and shows how little the SDK asks of a game.
//!
//! A reply is `NAME RUN: TEXT`, where RUN differs for each start of the process. Some words are also commands:
//! READY, ALLOCATE, RESERVE SECONDS, SHUTDOWN, CONDITION TYPE STATUS, MUTE (stop pinging), EXIT CODE,
//! BURN MILLICORES (use that much CPU from now on) and HOLD MIB (take that much more memory).

use std::{
    env,
    hint::black_box,
    io, process,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, UdpSocket},
    signal::unix::{SignalKind, signal},
    time::sleep,
};

#[derive(Parser)]
struct Options {
    /// The ports to listen on, for both UDP and TCP
    #[arg(long, env = "FLATTOP_PORT_GAME", value_delimiter = ',', default_value = "7654")]
    ports: Vec<u16>,
    /// Wait for the READY command in place of calling Ready at once
    #[arg(long)]
    manual: bool,
    /// Fail at start-up, as a broken build would
    #[arg(long)]
    crash: bool,
}

static RUN: LazyLock<String> =
    LazyLock::new(|| format!("{} {:08x}", env::var("HOSTNAME").unwrap_or("game".into()), fastrand::u32(..)));
static IS_MUTE: AtomicBool = AtomicBool::new(false);

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let options = Options::parse();
    if options.crash {
        std::fs::write("/dev/termination-log", "cannot load the map").ok();
        process::exit(3);
    }
    let mut terminate = signal(SignalKind::terminate())?;
    for port in options.ports {
        tokio::spawn(serve_udp(UdpSocket::bind(("0.0.0.0", port)).await?));
        tokio::spawn(serve_tcp(TcpListener::bind(("0.0.0.0", port)).await?));
        println!("listening on {port}");
    }
    if env::var_os("AGONES_SDK_HTTP_PORT").is_some() {
        tokio::spawn(async move {
            while !options.manual && sdk("POST /ready", json!({})).await.is_err() {
                sleep(Duration::from_millis(100)).await;
            }
            while !IS_MUTE.load(Ordering::Relaxed) {
                sdk("POST /health", json!({})).await.ok();
                sleep(Duration::from_millis(500)).await;
            }
        });
    }
    terminate.recv().await;
    Ok(())
}

async fn serve_udp(socket: UdpSocket) -> io::Result<()> {
    let mut packet = [0; 1024];
    loop {
        let (length, player) = socket.recv_from(&mut packet).await?;
        socket.send_to(answer(&String::from_utf8_lossy(&packet[..length])).await.as_bytes(), player).await.ok();
    }
}

async fn serve_tcp(listener: TcpListener) -> io::Result<()> {
    loop {
        let (reader, mut writer) = listener.accept().await?.0.into_split();
        tokio::spawn(async move {
            let mut lines = BufReader::new(reader.take(1 << 20)).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                writer.write_all(answer(&line).await.as_bytes()).await.ok();
            }
        });
    }
}

async fn answer(text: &str) -> String {
    let outcome = match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["READY"] => sdk("POST /ready", json!({})).await,
        ["ALLOCATE"] => sdk("POST /allocate", json!({})).await,
        ["RESERVE", seconds] => sdk("POST /reserve", json!({"seconds": seconds})).await,
        ["SHUTDOWN"] => sdk("POST /shutdown", json!({})).await,
        ["CONDITION", key, value] => sdk("PUT /condition", json!({"key": key, "value": value})).await,
        ["EXIT", code] => process::exit(code.parse().unwrap_or(1)),
        ["BURN", millicores] => {
            millicores.parse().map(|it| drop(thread::spawn(move || burn(it)))).map_err(io::Error::other)
        }
        ["HOLD", mib] => mib
            .parse::<u16>()
            .map(|mib| _ = black_box(vec![1_u8; usize::from(mib) << 20].leak()))
            .map_err(io::Error::other),
        ["MUTE"] => {
            IS_MUTE.store(true, Ordering::Relaxed);
            Ok(())
        }
        _ => Ok(()),
    };
    format!("{}: {}\n", *RUN, outcome.map_or_else(|error| format!("failed: {error}"), |()| text.trim().into()))
}

/// Goes by the CPU time that the kernel has counted, so the amount holds on a busy machine too.
fn burn(millicores: u32) -> io::Result<()> {
    let began = Instant::now();
    loop {
        let stat = std::fs::read_to_string("/proc/thread-self/stat")?;
        let hundredths: u64 = stat.split(' ').skip(13).take(2).filter_map(|time| time.parse::<u64>().ok()).sum();
        if Duration::from_millis(hundredths * 10) > began.elapsed() * millicores / 1000 {
            thread::sleep(Duration::from_millis(20));
        }
    }
}

/// One call to the sidecar's REST interface.
async fn sdk(call: &str, body: Value) -> io::Result<()> {
    let port =
        env::var("AGONES_SDK_HTTP_PORT").or_else(|_| env::var("CARRIER_SDK_HTTP_PORT")).map_err(io::Error::other)?;
    let mut sidecar = TcpStream::connect(format!("127.0.0.1:{port}")).await?;
    let (body, mut reply) = (body.to_string(), String::new());
    let head = format!("{call} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}", body.len());
    sidecar.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
    sidecar.read_to_string(&mut reply).await?;
    if reply.starts_with("HTTP/1.1 200") {
        Ok(())
    } else {
        Err(io::Error::other(reply.lines().last().unwrap_or_default()))
    }
}
