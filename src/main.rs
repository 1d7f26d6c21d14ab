fn main() -> std::process::ExitCode {
    flattop::cli::main()
}
