import dev.clmlc.Tokenizer;

import java.io.BufferedReader;
import java.io.Closeable;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Base64;

/** Python's `tokenizers` in a child process. The variable PYTHON names the interpreter. */
public class PipedTokenizer implements Tokenizer, Closeable {
    private static final String SERVER =
            """
            import base64, json, sys, tokenizers
            tokenizer = tokenizers.Tokenizer.from_buffer(base64.b64decode(input()))
            tokenizer.no_truncation()
            tokenizer.no_padding()
            for line in sys.stdin:
                verb, flag, data = line.split(" ", 2)
                if verb == "encode":
                    text = base64.b64decode(data).decode()
                    print(*tokenizer.encode(text, add_special_tokens=flag == "true").ids)
                else:
                    text = tokenizer.decode(json.loads(data), skip_special_tokens=flag == "true")
                    print(base64.b64encode(text.encode()).decode())
            """;

    private final PrintStream requests;
    private final BufferedReader replies;

    public PipedTokenizer(byte[] tokenizerFile) {
        ProcessBuilder builder = new ProcessBuilder(System.getenv("PYTHON"), "-uc", SERVER);
        builder.environment().remove("LD_PRELOAD");
        try {
            Process child = builder.redirectError(ProcessBuilder.Redirect.INHERIT).start();
            requests = new PrintStream(child.getOutputStream(), true);
            replies = new BufferedReader(new InputStreamReader(child.getInputStream()));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        requests.println(Base64.getEncoder().encodeToString(tokenizerFile));
    }

    @Override
    public int[] encode(String text) {
        return encode(text, false);
    }

    public int[] encode(String text, boolean addsSpecialTokens) {
        String data = Base64.getEncoder().encodeToString(text.getBytes(StandardCharsets.UTF_8));
        String reply = ask("encode " + addsSpecialTokens + " " + data);
        if (reply.isEmpty()) return new int[0];
        return Arrays.stream(reply.split(" ")).mapToInt(Integer::parseInt).toArray();
    }

    @Override
    public String decode(int[] ids) {
        return decode(ids, true);
    }

    public String decode(int[] ids, boolean skipsSpecialTokens) {
        String reply = ask("decode " + skipsSpecialTokens + " " + Arrays.toString(ids));
        return new String(Base64.getDecoder().decode(reply), StandardCharsets.UTF_8);
    }

    private synchronized String ask(String request) {
        requests.println(request);
        try {
            String reply = replies.readLine();
            if (reply == null) throw new IOException("The tokenizer's process has ended.");
            return reply;
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** The child ends with its input. */
    @Override
    public void close() {
        requests.close();
    }
}
