#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: scripts/launch_server.sh [--nccl-pcie] [--foreground] [more SGLang flags...]

Starts SGLang with both parsers, waits for it, and runs `python -m pipeline.doctor` on it.
The server stays up when this ends. Its log is sglang-PORT.log and its process id is in sglang-PORT.pid.

  --nccl-pcie    the settings used on 8x RTX PRO 6000, which have no NVLink
  --foreground   become the server and skip the check, for systemd

Environment, with the defaults:
  MODEL=moonshotai/Kimi-K2.5  TP=8  HOST=127.0.0.1  PORT=30000  CONTEXT=32768  WAIT=3600
  REASONING_PARSER=kimi_k2  TOOL_PARSER=kimi_k2  SGLANG_PYTHON=python  PYTHON=python  CONFIG=
TEXT
}

host=${HOST:-127.0.0.1} port=${PORT:-30000} foreground=no
flags=(
  --model-path "${MODEL:-moonshotai/Kimi-K2.5}" --tp-size "${TP:-8}" --trust-remote-code
  --reasoning-parser "${REASONING_PARSER:-kimi_k2}" --tool-call-parser "${TOOL_PARSER:-kimi_k2}"
  --context-length "${CONTEXT:-32768}" --mem-fraction-static 0.85 --host "$host" --port "$port"
)
for argument in "$@"; do
  case $argument in
    -h | --help) usage && exit 0 ;;
    --foreground) foreground=yes ;;
    --nccl-pcie)
      export NCCL_PROTO=LL NCCL_ALGO=Ring NCCL_P2P_LEVEL=SYS NCCL_MAX_NCHANNELS=16 NCCL_BUFFSIZE=16777216 NCCL_NTHREADS=512
      flags+=(--disable-custom-all-reduce)
      ;;
    *) flags+=("$argument") ;;
  esac
done

server=("${SGLANG_PYTHON:-python}" -m sglang.launch_server "${flags[@]}")
if [ $foreground = yes ]; then exec "${server[@]}"; fi

python=${PYTHON:-python} log=sglang-$port.log
[ "$host" = 0.0.0.0 ] && host=127.0.0.1
if ! "$python" -c 'import pipeline.config' 2>/dev/null; then
  echo "$python does not have the pipeline. Activate its environment, or set PYTHON." >&2 && exit 2
fi
listening() { (exec 3<>"/dev/tcp/$host/$port") 2>/dev/null; }
if listening; then
  echo "Port $port is in use. Stop that server, or set PORT." >&2 && exit 2
fi

set -m # a process group of its own, so that a Ctrl-C here leaves it running
nohup "${server[@]}" >>"$log" 2>&1 </dev/null &
pid=$!
set +m
echo $pid >"sglang-$port.pid"
echo "SGLang is starting; a large model takes about ten minutes. Its log is $log. To stop it: kill $pid" >&2

until listening; do
  if ! kill -0 $pid 2>/dev/null; then
    tail -n 20 "$log" >&2 && echo "SGLang has exited. The rest is in $log." >&2 && exit 3
  elif [ $SECONDS -ge "${WAIT:-3600}" ]; then
    echo "SGLang is still not listening after $SECONDS s. Read $log." >&2 && exit 3
  fi
  sleep 1
done
exec "$python" -m pipeline.doctor --base-url "http://$host:$port" --wait "${WAIT:-3600}" ${CONFIG:+--config "$CONFIG"}
