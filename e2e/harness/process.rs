//! Child processes that never outlive their test.

use std::{
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
};

use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

use super::until;

pub const FLATTOP: &str = env!("CARGO_BIN_EXE_flattop");

/// A folder that goes when this does.
pub struct Scratch(PathBuf);

impl Scratch {
    /// In memory, so that the disk does not set etcd's pace.
    pub fn new() -> Self {
        let path = PathBuf::from(format!("/dev/shm/flattop-{}-{:08x}", std::process::id(), fastrand::u32(..)));
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

/// A command whose process the kernel kills if this one dies.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program).kill_on_drop(true).stdin(Stdio::null());
    command
}

/// Runs to the end, and gives standard output or else standard error.
pub async fn output(command: &mut Command, input: &str) -> Result<String, String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let feed = async move { stdin.write_all(input.as_bytes()).await.ok() };
    let (_, output) = tokio::join!(feed, tokio::time::timeout(super::PATIENCE * 2, child.wait_with_output()));
    let output = output.unwrap_or_else(|_| panic!("{command:?} did not end")).unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap().trim_end().to_owned();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, folder: &Scratch, name: &str) -> Self {
        let log = folder.path(&format!("{name}-{:04x}.log", fastrand::u16(..)));
        let file = File::create(&log).unwrap();
        Self { child: command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(), log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Waits for a line with this text in it, and returns the rest of that line.
    pub async fn says(&mut self, text: &str) -> String {
        until(text, async || {
            let has_ended = self.has_ended();
            let found = self.log().lines().find_map(|line| Some(line.split_once(text)?.1.to_owned()));
            assert!(found.is_some() || !has_ended, "it ended without saying {text:?}");
            found
        })
        .await
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub async fn signal(&self, name: &str) {
        output(command("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &self.id().to_string()]), "").await.unwrap();
    }

    pub async fn stop(&mut self, signal: &str) -> ExitStatus {
        self.signal(signal).await;
        self.ends().await
    }

    pub async fn ends(&mut self) -> ExitStatus {
        until("a process to end", async || self.child.try_wait().unwrap()).await
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(12).collect();
            let name = self.log.file_name().map(Path::new).unwrap().display();
            eprintln!("--- the end of {name}\n{}", tail.into_iter().rev().collect::<Vec<_>>().join("\n"));
        }
    }
}

/// A port on loopback that no other test has been given. It is below those that the kernel hands to clients.
pub fn free_port() -> u16 {
    static NEXT: std::sync::LazyLock<std::sync::atomic::AtomicU16> =
        std::sync::LazyLock::new(|| fastrand::u16(21000..30000).into());
    let candidates = std::iter::repeat_with(|| NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    candidates.take(1000).find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
