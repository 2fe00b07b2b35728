import static dev.clmlc.ClmlcException.Kind.ARGUMENT;
import static dev.clmlc.ClmlcException.Kind.CONTEXT;

import dev.clmlc.Chat;
import dev.clmlc.Generation;
import dev.clmlc.Generation.Ending;
import dev.clmlc.Generator;
import dev.clmlc.Model;
import dev.clmlc.Sampling;
import dev.clmlc.Tokenizer;
import dev.clmlc.TurnMarkers;
import dev.clmlc.Workspace;

import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Iterator;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;

/**
 * What a chat does beside answering. Takes the tiny model, another model's tokenizer file, and in
 * Base64 Python's answer to "Hello" until the context is full.
 */
final class ChatRules {
    private static final Sampling GREEDY = new Sampling().setTemperature(0);
    private static Generator generator;
    private static PipedTokenizer tokenizer;
    private static TurnMarkers markers;
    private static String whole;

    public static void main(String[] arguments) throws Exception {
        try (Model model = Model.open(new File(arguments[0]));
                Workspace workspace = ChatTurns.workspace()) {
            generator = new Generator(workspace, model);
            tokenizer = new PipedTokenizer(model.getTokenizerFile());
            markers = model.getTurnMarkers();
        }
        whole = ChatPrompts.text(arguments[2]);
        wrongTokenizers(new PipedTokenizer(Files.readAllBytes(Path.of(arguments[1]))));
        fullContext();
        refusals();
        interruptions();
        threads();
        errors();
    }

    private static Chat chat() {
        return new Chat(generator, tokenizer, markers);
    }

    private static Chat chat(Function<String, int[]> encode, Function<int[], String> decode) {
        Tokenizer changed =
                new Tokenizer() {
                    public int[] encode(String text) {
                        return encode.apply(text);
                    }

                    public String decode(int[] ids) {
                        return decode.apply(ids);
                    }
                };
        return new Chat(generator, changed, markers);
    }

    private static void wrongTokenizers(Tokenizer other) {
        Checks.fails(ARGUMENT, "this model's ids", () -> new Chat(generator, other, markers));
        Checks.fails(
                ARGUMENT,
                "adds tokens",
                () -> chat(text -> tokenizer.encode(text, true), tokenizer::decode));
        Checks.fails(
                ARGUMENT,
                "skip special",
                () -> chat(tokenizer::encode, ids -> tokenizer.decode(ids, false)));
        int context = generator.getContext();
        Function<String, int[]> cutting =
                text -> Arrays.stream(tokenizer.encode(text)).limit(context).toArray();
        Checks.fails(ARGUMENT, "after " + context, () -> chat(cutting, tokenizer::decode));
    }

    private static void fullContext() {
        Chat chat = chat();
        Generation<String> answer = chat.send("Hello", GREEDY);
        StringBuilder text = new StringBuilder();
        Checks.fails(CONTEXT, "context is full", () -> answer.forEach(text::append));
        Checks.equal(text.toString(), whole);
        Checks.equal(chat.getTurns(), List.of("Hello", whole));
        Checks.equal(answer.getEnding(), Ending.CONTEXT);
        assert !answer.iterator().hasNext();
    }

    /** None ends the answer that is under way. */
    private static void refusals() {
        Chat chat = chat();
        Iterator<String> pieces = chat.send("Hello", GREEDY).iterator();
        String first = pieces.next();
        Checks.fails(CONTEXT, "context is full", () -> chat.send("1 2 ".repeat(200)));
        Checks.fails(ARGUMENT, "lone surrogate", () -> chat.send("a\ud83d"));
        Checks.fails(ARGUMENT, "lone surrogate", () -> chat.setSystem("\ude00a"));
        Checks.fails(ARGUMENT, "is null", () -> chat.send(null));
        Checks.fails(
                ARGUMENT, "temperature", () -> chat.send("a", new Sampling().setTemperature(-1)));
        Checks.fails(ARGUMENT, "pairs", () -> chat.setTurns(List.of("a")));
        Checks.fails(ARGUMENT, "pairs", () -> chat.setTurns(Arrays.asList("a", null)));
        Checks.fails(ARGUMENT, "cannot be 2", () -> markers.render(null, List.of("a", "b")));
        Checks.equal(chat.getSystem(), null);
        Checks.equal(chat.getTurns(), List.of("Hello", first));
        assert whole.startsWith(first + pieces.next() + pieces.next());
    }

    private static void interruptions() {
        Chat chat = chat();
        Generation<String> cancelled = chat.send("Hello", GREEDY);
        StringBuilder text = new StringBuilder(cancelled.iterator().next());
        cancelled.cancel();
        cancelled.forEach(text::append);
        Checks.equal(cancelled.getEnding(), Ending.CANCELLED);
        Checks.equal(chat.getTurns(), List.of("Hello", text.toString()));

        Generation<String> left = chat.send("a", GREEDY);
        String piece = left.iterator().next();
        Generation<String> last = chat.send("the", GREEDY);
        assert !left.iterator().hasNext();
        Checks.equal(left.getEnding(), Ending.CANCELLED);
        Checks.equal(chat.getTurns(), List.of("Hello", text.toString(), "a", piece, "the", ""));

        chat.setTurns(List.of());
        assert !last.iterator().hasNext();
        Checks.equal(chat.getTurns(), List.of());
    }

    /** Whichever comes first, each message is followed by just what its sender was given. */
    private static void threads() {
        Chat chat = chat();
        for (int round = 0; round < 20; round++) {
            chat.setTurns(List.of());
            List<CompletableFuture<List<String>>> senders = new ArrayList<>();
            for (String message : List.of("a", "the")) {
                Sampling few = new Sampling().setMaxTokens(5);
                senders.add(
                        CompletableFuture.supplyAsync(
                                () -> List.of(message, String.join("", chat.send(message, few))),
                                task -> new Thread(task).start()));
            }
            List<List<String>> pairs = senders.stream().map(CompletableFuture::join).toList();
            List<String> turns = chat.getTurns();
            assert List.of(turns.subList(0, 2), turns.subList(2, 4)).containsAll(pairs) : turns;
        }
    }

    private static void errors() {
        Chat chat = chat();
        Generation<String> answer = chat.send("Hello", GREEDY);
        String first = answer.iterator().next();
        tokenizer.close();
        Checks.fails(RuntimeException.class, "has ended", () -> answer.iterator().next());
        Checks.equal(answer.getEnding(), Ending.ERROR);
        assert !answer.iterator().hasNext();
        Checks.equal(chat.getTurns(), List.of("Hello", first));
    }
}
