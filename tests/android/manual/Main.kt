import ai.djl.huggingface.tokenizers.HuggingFaceTokenizer
import android.content.Context
import android.media.Image
import dev.clmlc.Sampling
import dev.clmlc.Workspace
import java.io.File

/** Calls each example of docs/android.md on the files of a folder, and writes the results there. */
fun main(words: Array<String>) {
    val folder = File(words[0])
    val context = Context(Checks.CACHE, Context.Assets(folder))
    fun read(name: String) = Checks.read(folder, name)

    println("why not: ${whyNoGpu(context)}")
    val classifier = gpuClassifier(context) ?: return
    classifier.use {
        for (name in listOf("image0", "image1")) {
            val image = read(name).asFloatBuffer()
            println(it.classify(FloatArray(image.limit(), image::get)))
        }
    }

    Workspace(context.codeCacheDir).use { workspace ->
        context.openModel("camera.clmlc").use(workspace::load).use { module ->
            val planes = listOf("u", "v").map { Image.Plane(read(it), 704, 2) }
            val image = Image(480, 640, arrayOf(Image.Plane(read("y"), 768, 1)) + planes)
            val scores = module.outputs[0].allocate()
            module.classify(image, 90, scores.asFloatBuffer())
            Checks.write(folder, "scores", scores)
        }
        context.openModel("cell.clmlc").use(workspace::load).use { module ->
            val state = module.stream(listOf(read("x0"), read("x1"))) { Checks.write(folder, "last", it) }
            Checks.write(folder, "state", state)
        }
    }

    HuggingFaceTokenizer.engines = java.util.function.Function { file ->
        object : PipedTokenizer(file), HuggingFaceTokenizer.Engine {}
    }
    context.openModel("chat.clmlc").use { Assistant(it, context.codeCacheDir) }.use { assistant ->
        val greedy = Sampling().apply { temperature = 0f; maxTokens = 6 }
        for ((turn, question) in listOf("the sing", "Hello").withIndex()) {
            File(folder, "answer$turn").writeText(buildString { assistant.ask(question, greedy, ::append) })
        }
        var pieces = 0
        assistant.ask("a", greedy.apply { maxTokens = 50 }) { pieces++; assistant.stop() }
        println("pieces until the stop: $pieces")
        // These would fill the context several times.
        repeat(12) { assistant.ask("the sing", greedy.apply { maxTokens = 6 }) {} }

        val closer = Thread(assistant::close)
        assistant.ask("a", greedy.apply { maxTokens = 30 }) {
            if (closer.state == Thread.State.NEW) closer.start()
            closer.join(300)
        }
    }
}
